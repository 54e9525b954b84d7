//! The `sops` key of a file: who can open it, which values are encrypted, and the MAC.

use chrono::{DateTime, SecondsFormat};
use serde_json::json;

use super::cipher::{Ciphertext, DataKey, Plain};
use super::keys::{self, Keys};
use super::rule::Rule;
use super::tree::{self, Entry, Item};
use super::{Creation, shamir};
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_base::yaml::{Flavor, Node};

/// The release of sops whose format is written.
const VERSION: &str = "3.13.1";
/// The kinds of key that only sops itself can use.
const OTHER_KINDS: [&str; 6] = ["pgp", "kms", "gcp_kms", "hckms", "azure_kv", "hc_vault"];

pub struct Metadata {
    /// As in the file, so that rewriting it keeps what kedge does not understand.
    pub entries: Vec<Entry>,
    pub rule: Rule,
    pub mac_only_encrypted: bool,
    settings: Node,
}

impl Metadata {
    pub fn read(entries: Vec<Entry>) -> Result<Self, Problem> {
        let line = entries.first().map_or(0, |first| first.line);
        let settings = tree::map_node(&entries, line, Flavor::Usual)?;
        let flag = settings.get("mac_only_encrypted").and_then(Node::as_text);
        let mac_only_encrypted = matches!(flag, Some("true" | "True" | "TRUE" | "t" | "T" | "1"));
        let metadata = Self {
            entries,
            rule: Rule::from_settings(&settings)?,
            mac_only_encrypted,
            settings,
        };
        metadata.mac()?;
        Ok(metadata)
    }

    pub fn create(creation: &Creation, key: &DataKey) -> Result<Self, Problem> {
        let group = |recipients: &[String], secret: &[u8]| {
            let wrap = |recipient| {
                Ok(json!({ "enc": keys::wrap(recipient, secret)?, "recipient": recipient }))
            };
            Ok::<_, Problem>(
                json!({ "age": recipients.iter().map(wrap).collect::<Result<Vec<_>, Problem>>()? }),
            )
        };
        if creation.groups.iter().any(Vec::is_empty) {
            return Err(Problem::new("cannot be encrypted without a recipient"));
        }
        let mut settings = match &creation.groups[..] {
            [only] => group(only, key.expose())?,
            several => {
                let shares = shamir::split(key.expose(), several.len() as u8, creation.threshold);
                let groups = several
                    .iter()
                    .zip(&shares)
                    .map(|(recipients, share)| group(recipients, share));
                json!({ "key_groups": groups.collect::<Result<Vec<_>, _>>()?, "shamir_threshold": creation.threshold })
            }
        };
        settings[creation.rule.setting] = json!(creation.rule.text);
        if creation.mac_only_encrypted {
            settings["mac_only_encrypted"] = json!(true);
        }
        settings["lastmodified"] = json!("");
        settings["mac"] = json!("");
        settings["version"] = json!(VERSION);
        settings.sort_all_objects();
        let settings = Node::from(settings);
        let Item::Map(entries) = Item::from_node(&settings, Item::Scalar) else {
            unreachable!("built as a map above")
        };
        Ok(Self {
            entries,
            rule: creation.rule.clone(),
            mac_only_encrypted: creation.mac_only_encrypted,
            settings,
        })
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.settings.get(key)?.as_text()
    }

    fn damaged(&self, key: &str) -> Problem {
        let problem = Problem::new(format!("has a missing or damaged `sops.{key}`"));
        problem
            .at_line(self.settings.line_of(&[key]))
            .hint("restore the file from Git")
    }

    /// The encrypted MAC, and the time that it is bound to.
    fn mac(&self) -> Result<(Ciphertext<'_>, String), Problem> {
        let time = self
            .text("lastmodified")
            .and_then(|text| DateTime::parse_from_rfc3339(text).ok());
        let time = time
            .ok_or_else(|| self.damaged("lastmodified"))?
            .to_rfc3339_opts(SecondsFormat::Secs, true);
        Ok((
            self.text("mac")
                .and_then(Ciphertext::parse)
                .ok_or_else(|| self.damaged("mac"))?,
            time,
        ))
    }

    pub fn check_mac(&self, key: &DataKey, computed: &str) -> Result<(), Problem> {
        let (mac, time) = self.mac()?;
        let cause = match key.decrypt(&mac, &time) {
            Some(Item::Scalar(stored)) if stored.text() == computed => return Ok(()),
            Some(_) => "a value was changed, added, moved or removed without sops",
            None => "`sops.mac` or `sops.lastmodified` was changed without sops",
        };
        let hint =
            "restore the file from Git, then make the change with sops or `kedge secret set`";
        Err(Problem::new(format!("fails its MAC check: {cause}")).hint(hint))
    }

    /// The entries to write, with a new time and MAC.
    pub fn stamped(mut self, key: &DataKey, mac: &str, now: Time) -> Vec<Entry> {
        let time = now.to_rfc3339_opts(SecondsFormat::Secs, true);
        for entry in &mut self.entries {
            match entry.key.as_deref() {
                Some("mac") => entry.item = Item::text(key.encrypt(&Plain::text(mac), &time)),
                Some("lastmodified") => entry.item = Item::text(&time),
                _ => {}
            }
        }
        self.entries
    }

    /// Keys at the top level are one group, and hide `key_groups`.
    fn groups(&self) -> &[Node] {
        let ungrouped = OTHER_KINDS
            .iter()
            .chain(&["age"])
            .any(|kind| !list(&self.settings, kind).is_empty());
        if ungrouped {
            std::slice::from_ref(&self.settings)
        } else {
            list(&self.settings, "key_groups")
        }
    }

    pub fn data_key(&self, keys: &Keys) -> Result<DataKey, Problem> {
        let open = |group| {
            list(group, "age")
                .iter()
                .find_map(|entry| keys.unwrap(entry.get("enc")?.as_text()?))
        };
        let groups = self.groups();
        let mut parts: Vec<_> = groups.iter().filter_map(open).collect();
        if parts.is_empty() {
            return Err(self.no_key(keys));
        }
        let needed = self
            .text("shamir_threshold")
            .and_then(|text| text.parse().ok())
            .unwrap_or(0)
            .max(2);
        let key = match (groups.len(), parts.len()) {
            (1, _) => parts.pop(),
            (_, opened) if opened >= needed => shamir::combine(&parts),
            (all, opened) => {
                let message = format!(
                    "needs keys from {needed} of its {all} key groups, and those found open {opened}"
                );
                return Err(
                    Problem::new(message).hint("put a key from each group in the age key file")
                );
            }
        };
        key.and_then(|key| DataKey::from_bytes(&key))
            .ok_or_else(|| self.damaged("age"))
    }

    fn no_key(&self, keys: &Keys) -> Problem {
        let entries = self.groups().iter().flat_map(|group| list(group, "age"));
        let wanted: Vec<_> = entries
            .filter_map(|entry| entry.get("recipient")?.as_text())
            .collect();
        let found = keys.recipients();
        if wanted.is_empty() {
            Problem::new("has no age recipient, and kedge decrypts only with age")
                .hint("add one to .sops.yaml and run `sops updatekeys` on the file")
        } else if keys.is_empty() {
            Problem::new("is encrypted, and no age key was found")
                .hint("set SOPS_AGE_KEY_FILE to the key's file")
        } else if wanted
            .iter()
            .any(|recipient| found.iter().any(|key| recipient.starts_with(key)))
        {
            self.damaged("age")
        } else {
            let wanted = abridged(&wanted);
            let found = abridged(&found);
            Problem::new(format!("is not encrypted to any age key that was found: it is for {wanted}")).hint(format!(
                "use one of those keys, or add {found} to .sops.yaml and have a holder of one run `sops updatekeys`"
            ))
        }
    }
}

fn list<'a>(node: &'a Node, key: &str) -> &'a [Node] {
    node.get(key).and_then(Node::as_list).unwrap_or_default()
}

/// RSA and post-quantum recipients run to hundreds of characters.
fn abridged(recipients: &[impl AsRef<str>]) -> String {
    let shorten = |recipient: &str| {
        console::truncate_str(&recipient.escape_debug().to_string(), 80, "…").into_owned()
    };
    recipients
        .iter()
        .map(|recipient| shorten(recipient.as_ref()))
        .collect::<Vec<_>>()
        .join(", ")
}
