//! Values that a draft adds to the site's secrets file, for `${kedge:secret:…}` to name.

use std::collections::BTreeMap;

use kedge_base::problem::Problem;
use kedge_base::yaml::{self, Kind, Node, Scalar};
use kedge_model::Tree;
use kedge_sops::{Draft, Keys};

pub struct SecretValues {
    /// The secrets file's.
    pub path: String,
    /// The key under which they all go.
    group: String,
    /// What the group has already, as from an earlier draft.
    stored: Node,
    added: BTreeMap<String, Scalar>,
}

impl SecretValues {
    pub fn under(group: &str, tree: &Tree, keys: &Keys) -> Result<Self, Problem> {
        let usual = kedge_spec::SECRETS_FILE;
        let other = usual.replace(".yaml", ".yml");
        let has_other = tree.files.contains_key(&other);
        let path = if has_other { other } else { usual.to_owned() };
        let mut stored = Node::null();
        if let Some(Ok(bytes)) = tree.files.get(&path) {
            let document = yaml::single_document(kedge_sops::documents(&path, bytes, keys)?)?;
            stored = document.get(group).cloned().unwrap_or(stored);
        }
        Ok(Self {
            path,
            group: group.to_owned(),
            stored,
            added: BTreeMap::new(),
        })
    }

    /// Gives its name, which is made of `word`. No value is replaced.
    pub fn add(&mut self, word: &str, value: &str) -> String {
        let word = word.to_lowercase();
        let word = word.replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
        let word = word.trim_matches('-');
        let fits = |name: &String| match (self.stored.get(name), self.added.get(name)) {
            (Some(stored), _) => stored.as_text() == Some(value),
            (None, added) => added.is_none_or(|added| added.text() == value),
        };
        let name = (1..).map(|number| format!("{word}-{number}")).find(fits);
        let name = name.expect("some number is free");
        if self.stored.get(&name).is_none() {
            self.added
                .insert(name.clone(), Scalar::new(value, Kind::Str));
        }
        format!("{}.{name}", self.group)
    }

    pub fn is_empty(&self) -> bool {
        self.added.is_empty()
    }

    pub fn set_in(self, file: &mut Draft) -> Result<(), Problem> {
        for (name, value) in self.added {
            file.set(&[&self.group, &name], value)?;
        }
        Ok(())
    }
}
