//! `.sops.yaml`: whom a new file is encrypted to, and how much of it.

use super::rule::{Rule, go_pattern};
use kedge_base::problem::Problem;
use kedge_base::yaml::{self, Node};

const OTHER_KINDS: [&str; 7] = [
    "pgp",
    "kms",
    "gcp_kms",
    "hckms",
    "azure_keyvault",
    "hc_vault",
    "hc_vault_transit_uri",
];

#[derive(Debug, Clone)]
pub struct Creation {
    /// Between 1 and 255 groups of recipients.
    pub(super) groups: Vec<Vec<String>>,
    pub(super) threshold: u8,
    pub(super) rule: Rule,
    pub(super) mac_only_encrypted: bool,
}

impl Creation {
    pub fn for_recipients(recipients: &[String]) -> Self {
        Self {
            groups: vec![recipients.to_vec()],
            threshold: 1,
            rule: Rule::default(),
            mac_only_encrypted: false,
        }
    }

    /// The first creation rule that matches `path`, which is relative to the config's directory.
    pub fn from_config(config: &[u8], path: &str) -> Result<Self, Problem> {
        let config = yaml::single_document(yaml::documents(yaml::text(config)?)?)?;
        for rule in config
            .get("creation_rules")
            .and_then(Node::as_list)
            .unwrap_or_default()
        {
            let source = rule
                .get("path_regex")
                .and_then(Node::as_text)
                .unwrap_or_default();
            let pattern = go_pattern("path_regex", source)
                .map_err(|error| error.at_line(rule.line_of(&["path_regex"])));
            if pattern?.is_match(path) {
                return Self::from_rule(rule).map_err(|problem| problem.at_line(rule.line));
            }
        }
        Err(Problem::new(format!("has no creation rule for {path}"))
            .hint("add one whose `path_regex` matches it"))
    }

    fn from_rule(rule: &Node) -> Result<Self, Problem> {
        let listed = rule
            .get("key_groups")
            .and_then(Node::as_list)
            .filter(|groups| !groups.is_empty());
        let groups = listed.unwrap_or(std::slice::from_ref(rule));
        let groups = groups
            .iter()
            .map(recipients)
            .collect::<Result<Vec<_>, _>>()?;
        if groups.iter().any(Vec::is_empty) {
            return Err(Problem::new(
                "has a creation rule or key group without an `age` recipient",
            ));
        }
        let count =
            u8::try_from(groups.len()).map_err(|_| Problem::new("has more than 255 key groups"))?;
        let threshold = match rule
            .get("shamir_threshold")
            .and_then(Node::as_text)
            .map(str::parse)
        {
            Some(Ok(threshold)) if (2..=count).contains(&threshold) => threshold,
            None | Some(Ok(0)) => count,
            _ if count == 1 => count,
            _ => {
                return Err(Problem::new(format!(
                    "`shamir_threshold` must be from 2 to {count}"
                )));
            }
        };
        let flag = rule
            .get("mac_only_encrypted")
            .and_then(Node::as_text)
            .unwrap_or_default();
        let mac_only_encrypted = ["true", "yes", "on", "y"].contains(&&*flag.to_ascii_lowercase());
        Ok(Self {
            groups,
            threshold,
            rule: Rule::from_settings(rule)?,
            mac_only_encrypted,
        })
    }
}

/// Leaving out a key of another kind would lock its owner out, so such a rule is refused.
fn recipients(group: &Node) -> Result<Vec<String>, Problem> {
    let items = |key| {
        group
            .get(key)
            .map(|node| node.as_list().unwrap_or(std::slice::from_ref(node)))
            .unwrap_or_default()
    };
    let given = |node: &Node| !node.is_null() && node.as_text() != Some("");
    if let Some(kind) = OTHER_KINDS
        .into_iter()
        .find(|kind| items(kind).iter().any(given))
    {
        let problem = Problem::new(format!(
            "asks for `{kind}` keys, and kedge encrypts only with age"
        ));
        return Err(problem
            .at_line(group.line_of(&[kind]))
            .hint("create the file with sops; kedge can then change it"));
    }
    let merged = items("merge")
        .iter()
        .map(recipients)
        .collect::<Result<Vec<_>, _>>()?
        .concat();
    let own = items("age")
        .iter()
        .filter_map(Node::as_text)
        .flat_map(|text| text.split(','))
        .map(str::trim);
    let all = merged.into_iter().chain(
        own.filter(|recipient| !recipient.is_empty())
            .map(String::from),
    );
    Ok(all.collect::<indexmap::IndexSet<_>>().into_iter().collect())
}
