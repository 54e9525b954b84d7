//! New files for a site. They are sealed and checked in memory, so that they are written all or not
//! at all.

use std::collections::BTreeMap;

use super::secret_values::SecretValues;
use kedge_base::Time;
use kedge_base::problem::{Problem, Problems};
use kedge_base::yaml::Node;
use kedge_machineconfig::Bundle;
use kedge_model::{Desired, Tree};
use kedge_sops::{Creation, Keys};

pub const SOPS_CONFIG: &str = ".sops.yaml";
const SCHEMA_FOLDER: &str = ".kedge/schemas";

#[derive(Default)]
pub struct Scaffold {
    plain: BTreeMap<String, String>,
    secret: BTreeMap<String, Vec<Node>>,
    pub(super) secret_values: Option<SecretValues>,
    /// A secret file that the check needs, but that is not written.
    pub(super) placeholder: Option<String>,
    /// What a person should know of the files.
    pub notes: Vec<Problem>,
}

pub struct Finished {
    /// By path from the site's root.
    pub files: BTreeMap<String, String>,
    /// The one of them that exists, and gains values.
    pub amended: Option<String>,
    pub notes: Vec<Problem>,
    /// The site with these files.
    pub desired: Desired,
}

pub fn schema_files() -> impl Iterator<Item = (String, String)> {
    kedge_spec::schemas().into_iter().map(|(kind, schema)| {
        (
            format!("{SCHEMA_FOLDER}/{kind}.json"),
            format!("{schema:#}\n"),
        )
    })
}

impl Scaffold {
    pub(super) fn add(&mut self, path: impl Into<String>, text: impl Into<String>) {
        self.plain.insert(path.into(), text.into());
    }

    pub(super) fn add_secret(&mut self, path: impl Into<String>, documents: Vec<Node>) {
        self.secret.insert(path.into(), documents);
    }

    /// With the line that points editors to its schema, if the site has that.
    pub(super) fn add_linked(&mut self, path: &str, kind: &str, text: &str, tree: &Tree) {
        let schema = format!("{SCHEMA_FOLDER}/{kind}.json");
        let up = "../".repeat(path.matches('/').count());
        if tree.files.contains_key(&schema) || self.plain.contains_key(&schema) {
            self.add(
                path,
                format!("# yaml-language-server: $schema={up}{schema}\n{text}"),
            )
        } else {
            self.add(path, text)
        }
    }

    /// `rule` gives the creation rule for a path, or None if there is no `.sops.yaml`. One is then
    /// added.
    pub fn finish(
        mut self,
        tree: &Tree,
        keys: &Keys,
        rule: impl Fn(&str) -> Result<Option<Creation>, Problem>,
        now: Time,
    ) -> Result<Finished, Problems> {
        let mut recipients = keys.recipients();
        recipients.sort_by_key(|recipient| !recipient.starts_with("age1"));
        let no_key = || {
            Problem::new("there is no age key")
                .hint("run `kedge init --no-cluster`, or set SOPS_AGE_KEY_FILE")
        };
        let own = recipients.get(..1).ok_or_else(no_key)?;
        if rule(kedge_spec::SECRETS_FILE).is_ok_and(|rule| rule.is_none()) {
            self.add(
                SOPS_CONFIG,
                format!("creation_rules:\n  - age: {}\n", own[0]),
            );
        }
        let mut files = self.plain;
        let creation = |path: &str| {
            rule(path).map(|rule| rule.unwrap_or_else(|| Creation::for_recipients(own)))
        };
        for (path, documents) in self.secret {
            let text = kedge_sops::create(&path, &documents, &creation(&path)?)?
                .seal_all_but(Bundle::is_public, now);
            files.insert(
                path.clone(),
                text.map_err(|problem| problem.in_file(&path))?,
            );
        }
        let exists = |path: &String| {
            Problem::new("exists already, and kedge overwrites nothing").in_file(path)
        };
        let taken: Vec<_> = files
            .keys()
            .filter(|path| tree.files.contains_key(*path))
            .map(exists)
            .collect();
        if !taken.is_empty() {
            return Err(Problems(taken));
        }
        let mut amended = None;
        if let Some(values) = self.secret_values.filter(|values| !values.is_empty()) {
            let path = values.path.clone();
            let mut file = match tree.files.get(&path) {
                Some(Ok(bytes)) => kedge_sops::edit(amended.insert(path.clone()), bytes, keys)?,
                _ => kedge_sops::create(&path, &[], &creation(&path)?)?,
            };
            let text = values
                .set_in(&mut file)
                .and_then(|()| file.seal_all_but(|_| false, now));
            files.insert(path.clone(), text.map_err(|it| it.in_file(&path))?);
        }
        let mut whole = tree.clone();
        for (path, text) in files.iter() {
            whole.insert(path, text.clone());
        }
        let desired = kedge_spec::load(&whole, keys).map_err(|mut problems| {
            problems.0.push(Problem::new(
                "the site would be invalid as above, so nothing was written",
            ));
            problems
        })?;
        files.retain(|path, _| Some(path) != self.placeholder.as_ref());
        Ok(Finished {
            files,
            amended,
            notes: self.notes,
            desired,
        })
    }
}
