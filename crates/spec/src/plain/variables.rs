//! `${kedge:…}` in user data. What is filled in is never looked at again.

use std::collections::BTreeMap;

use secrecy::ExposeSecret;
use zeroize::Zeroizing;

use crate::files::{Files, SECRETS_FILE, normalize};
use crate::stray_secrets::OPENING;
use kedge_base::problem::Problem;
use kedge_model::{VmSpec, digest};

const KNOWN: &str =
    "user data has vm.name, vm.number, vm.address, vms.NAME.address, file:PATH and secret:NAME";
const ROUNDS: u32 = 100_000;

/// What stands for each secret in a digest. Marks and file names show digests, so guessing a secret
/// from one is made as slow as from a password's hash.
pub struct Prints {
    salt: String,
    /// By a quick digest, which stays in memory.
    known: BTreeMap<String, String>,
}

impl Prints {
    pub fn of(site: &str) -> Self {
        Self {
            salt: format!("kedge user data of {site}"),
            known: BTreeMap::new(),
        }
    }

    pub fn get(&mut self, secret: &str) -> String {
        let slow = || {
            let (secret, salt) = (secret.as_bytes(), self.salt.as_bytes());
            hex::encode(pbkdf2::pbkdf2_hmac_array::<sha2::Sha256, 16>(
                secret, salt, ROUNDS,
            ))
        };
        self.known
            .entry(digest([secret]))
            .or_insert_with(slow)
            .clone()
    }
}

pub struct Variables<'a> {
    pub files: &'a Files<'a>,
    pub guest: &'a VmSpec,
    pub all: &'a [VmSpec],
    /// Of the file, no part of which may then be quoted.
    pub is_encrypted: bool,
    pub has_secret: bool,
}

impl Variables<'_> {
    /// With `prints`, those stand for the secrets. None if there is nothing to fill in.
    pub fn fill(
        &mut self,
        text: &str,
        is_command: bool,
        mut prints: Option<&mut Prints>,
    ) -> Result<Option<Zeroizing<String>>, Problem> {
        let Some((start, rest)) = text.split_once(OPENING) else {
            return Ok(None);
        };
        let mut filled = Zeroizing::new(start.to_owned());
        for piece in rest.split(OPENING) {
            let (name, rest) = (piece.split_once('}'))
                .ok_or_else(|| Problem::new("a `${kedge:` has no closing `}`"))?;
            let (value, is_secret) = self.value(name).map_err(|problem| match problem.file {
                None if self.is_encrypted => {
                    Problem::new("a `${kedge:…}` has no value").hint(KNOWN)
                }
                _ => problem,
            })?;
            let is_word =
                |letter: char| letter.is_ascii_alphanumeric() || "_.,:/@%+=-".contains(letter);
            if is_command && !value.chars().all(is_word) {
                let shown = if self.is_encrypted { "…" } else { name };
                let problem = Problem::new(format!(
                    "the value of `{OPENING}{shown}}}` has characters that a shell would read as code"
                ));
                return Err(problem.hint("put it into a file with a cloud-config's `write_files`, or give the command as a list"));
            }
            self.has_secret |= is_secret;
            match prints.as_mut().filter(|_| is_secret) {
                Some(prints) => filled.push_str(&prints.get(&value)),
                None => filled.push_str(&value),
            }
            filled.push_str(rest);
        }
        Ok(Some(filled))
    }

    /// And whether it is a secret. A sealed one is empty.
    fn value(&self, name: &str) -> Result<(Zeroizing<String>, bool), Problem> {
        let Self {
            files, guest, all, ..
        } = *self;
        if let Some(name) = name.strip_prefix("secret:") {
            let secret = files.secret(&files.default_path(SECRETS_FILE)?, name)?;
            return Ok((
                secret.unwrap_or_default().expose_secret().to_owned().into(),
                true,
            ));
        }
        if let Some(path) = name.strip_prefix("file:") {
            let path = normalize(path)?;
            let text = files.text(&path)?.unwrap_or_default();
            let text = Zeroizing::new(text.replace("\r\n", "\n"));
            return Ok((text.trim_end().to_owned().into(), files.is_encrypted(&path)));
        }
        let named = |name: &str| {
            let unknown = || Problem::new(format!("its Proxmox has no plain VM `{name}`"));
            let found = all.iter().find(|other| other.name == name);
            found.ok_or_else(|| unknown().suggest(name, all.iter().map(|it| it.name.as_str())))
        };
        let value = match name.split('.').collect::<Vec<_>>()[..] {
            ["vm", "name"] => guest.name.clone(),
            ["vm", "number"] if guest.group.is_empty() => "1".to_owned(),
            ["vm", "number"] => guest.name[guest.group.len() + 1..].to_owned(),
            ["vm", "address"] => address(guest, None)?,
            ["vm", nic, "address"] => address(guest, Some(nic))?,
            ["vms", other, "address"] => address(named(other)?, None)?,
            ["vms", other, nic, "address"] => address(named(other)?, Some(nic))?,
            _ => {
                return Err(
                    Problem::new(format!("unknown variable `{OPENING}{name}}}`")).hint(KNOWN),
                );
            }
        };
        Ok((value.into(), false))
    }
}

/// Of this NIC, or the first that has one. IPv4 goes first.
fn address(guest: &VmSpec, nic: Option<&str>) -> Result<String, Problem> {
    let numbers = (0..32).filter(|number| nic.is_none_or(|nic| nic == format!("net{number}")));
    let mut configs = numbers.filter_map(|number| guest.settings.get(&format!("ipconfig{number}")));
    let fixed = configs.find_map(|config| {
        let mut fields = ["ip", "ip6"].into_iter();
        fields.find_map(|field| Some(config.get(field)?.split_once('/')?.0.to_owned()))
    });
    let on = nic.map(|nic| format!(" on {nic}")).unwrap_or_default();
    fixed.ok_or_else(|| Problem::new(format!("{} has no fixed address{on}", guest.name)))
}
