//! The tree's files as documents or text, decrypted where they are encrypted.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::str::FromStr;

use bytes::Bytes;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use secrecy::SecretString;
use zeroize::Zeroizing;

use kedge_base::problem::Problem;
use kedge_base::yaml::{self, Flavor, Node};
use kedge_model::Tree;
use kedge_sops::Keys;

pub const SECRETS_FILE: &str = "secrets/secrets.sops.yaml";

/// What all of a site's YAML may take once it is read. Each file has a limit too, but a commit may
/// hold thousands.
const MAX_PARSED_BYTES: usize = 256 << 20;

type Parsed = Result<Rc<[Node]>, Problem>;

pub struct Files<'a> {
    tree: &'a Tree,
    /// Without keys, an encrypted file gives only its shape.
    keys: Option<&'a Keys>,
    parsed: RefCell<BTreeMap<(String, Flavor), Parsed>>,
    parsed_bytes: Cell<usize>,
    /// Finding out takes a look at the whole file, and is asked for each of its documents.
    encrypted: RefCell<BTreeMap<String, bool>>,
    skipped: RefCell<BTreeSet<String>>,
    /// The files, and the keys in them, below which `${kedge:secret:…}` is filled in.
    filled: RefCell<BTreeMap<String, BTreeSet<Vec<String>>>>,
    pub used: RefCell<BTreeSet<String>>,
    pub skips_patches: bool,
}

/// A path from the root, as the tree spells it.
pub fn normalize(path: &str) -> Result<String, Problem> {
    let outside = || {
        Problem::new(format!("`{path}` is outside the repository"))
            .hint("give a path from its root")
    };
    let mut parts = Vec::new();
    for part in path.trim().split(['/', '\\']) {
        match part {
            "" if parts.is_empty() => return Err(outside()),
            "" | "." => {}
            ".." => {
                parts.pop().ok_or_else(outside)?;
            }
            part => parts.push(part),
        }
    }
    Ok(parts.join("/"))
}

impl<'a> Files<'a> {
    pub fn new(tree: &'a Tree, keys: Option<&'a Keys>) -> Self {
        Self {
            tree,
            keys,
            parsed: RefCell::default(),
            parsed_bytes: Cell::new(0),
            skips_patches: false,
            encrypted: RefCell::default(),
            skipped: RefCell::default(),
            filled: RefCell::default(),
            used: RefCell::default(),
        }
    }

    pub fn into_skipped(self) -> Vec<String> {
        Vec::from_iter(self.skipped.into_inner())
    }

    pub fn note_filled(&self, path: &str, key: &[&str]) {
        let key = key.iter().map(ToString::to_string).collect();
        let mut filled = self.filled.borrow_mut();
        filled.entry(path.to_owned()).or_default().insert(key);
    }

    pub fn is_filled(&self, path: &str, key: &[&str]) -> bool {
        let filled = self.filled.borrow();
        let mut known = filled.get(path).into_iter().flatten();
        known.any(|known| key.get(..known.len()).is_some_and(|start| known == start))
    }

    /// Each file that has been read as YAML so far.
    pub fn parsed_files(&self) -> Vec<(String, Rc<[Node]>)> {
        let parsed = self.parsed.borrow();
        let file =
            |((path, _), it): (&(String, _), &Parsed)| Some((path.clone(), it.clone().ok()?));
        parsed.iter().filter_map(file).collect()
    }

    pub fn recipients(&self) -> Vec<String> {
        self.keys.map(Keys::recipients).unwrap_or_default()
    }

    pub fn has(&self, path: &str) -> bool {
        self.tree.files.contains_key(path)
    }

    /// Each cluster's name and file.
    pub fn cluster_files(&self) -> impl Iterator<Item = (String, String)> {
        self.tree.files.keys().filter_map(|path| {
            let file = path
                .strip_prefix("clusters/")
                .filter(|file| !file.contains('/') && !file.starts_with('.'))?;
            let (stem, extension) = file.rsplit_once('.')?;
            let name = stem.strip_suffix(".sops").unwrap_or(stem);
            ["yaml", "yml"]
                .contains(&&*extension.to_lowercase())
                .then(|| (name.to_owned(), path.clone()))
        })
    }

    /// The name of each folder that holds a component.
    pub fn components(&self) -> impl Iterator<Item = &str> {
        let files = self
            .within("k8s")
            .filter_map(|(name, _)| name.split_once('/'));
        files
            .filter(|(_, file)| ["component.yaml", "component.yml"].contains(file))
            .map(|(folder, _)| folder)
    }

    /// Each file below a folder, by its path from there and from the root.
    pub fn within(&self, folder: &str) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        let prefix = format!("{folder}/");
        self.tree
            .files
            .range(prefix.clone()..)
            .map_while(move |(path, _)| Some((path.strip_prefix(&prefix)?, &**path)))
    }

    /// The file with this stem, and either of YAML's extensions.
    pub fn yaml_file(&self, stem: &str) -> Result<Option<String>, Problem> {
        let mut paths = ["yaml", "yml"]
            .into_iter()
            .map(|ending| format!("{stem}.{ending}"))
            .filter(|path| self.has(path));
        match (paths.next(), paths.next()) {
            (Some(one), Some(other)) => {
                Err(Problem::new(format!("both {one} and {other} exist")).hint("remove one"))
            }
            (path, _) => Ok(path),
        }
    }

    /// A default path, with whichever of YAML's extensions its file has.
    pub fn default_path(&self, path: &str) -> Result<String, Problem> {
        Ok(self
            .yaml_file(path.trim_end_matches(".yaml"))?
            .unwrap_or_else(|| path.to_owned()))
    }

    pub fn is_encrypted(&self, path: &str) -> bool {
        let mut known = self.encrypted.borrow_mut();
        *known.entry(path.to_owned()).or_insert_with(|| {
            self.bytes(path)
                .is_ok_and(|bytes| kedge_sops::is_encrypted(path, bytes))
        })
    }

    /// Whether a file is encrypted and there is no key, which is then noted as skipped.
    pub fn is_sealed(&self, path: &str) -> bool {
        let sealed = self.keys.is_none() && self.is_encrypted(path);
        if sealed {
            self.skipped.borrow_mut().insert(path.to_owned());
        }
        sealed
    }

    pub fn bytes(&self, path: &str) -> Result<&Bytes, Problem> {
        let missing = || {
            Problem::new(format!("there is no file {path}"))
                .suggest(path, self.tree.files.keys().map(|p| &**p))
        };
        let bytes = self.tree.files.get(path).ok_or_else(missing)?;
        self.used.borrow_mut().insert(path.to_owned());
        bytes
            .as_ref()
            .map_err(|problem| problem.clone().in_file(path))
    }

    pub fn documents(&self, path: &str) -> Result<Rc<[Node]>, Problem> {
        self.documents_as(path, Flavor::Usual)
    }

    /// An encrypted file's values have the types that sops gave them, whatever the flavor.
    pub fn documents_as(&self, path: &str, flavor: Flavor) -> Result<Rc<[Node]>, Problem> {
        let bytes = self.bytes(path)?;
        let parse = || match self.keys {
            _ if !kedge_sops::is_encrypted(path, bytes) => {
                yaml::text(bytes).and_then(|text| yaml::documents_with(text, flavor))
            }
            Some(keys) => kedge_sops::documents_as(path, bytes, keys, flavor),
            None => kedge_sops::shape(path, bytes),
        };
        let parse = || {
            self.within_limit(parse)
                .map(Rc::from)
                .map_err(|problem| problem.in_file(path))
        };
        self.parsed
            .borrow_mut()
            .entry((path.to_owned(), flavor))
            .or_insert_with(parse)
            .clone()
    }

    /// The text of a file that is not encrypted.
    pub fn plain_text(&self, path: &str) -> Option<&str> {
        let bytes = self.bytes(path).ok().filter(|_| !self.is_encrypted(path))?;
        yaml::text(bytes).ok()
    }

    /// Parses, unless that takes the site's YAML past its limit.
    pub fn within_limit(
        &self,
        parse: impl FnOnce() -> Result<Vec<Node>, Problem>,
    ) -> Result<Vec<Node>, Problem> {
        let check = || match self.parsed_bytes.get() {
            ..=MAX_PARSED_BYTES => Ok(()),
            _ => Err(Problem::new(format!(
                "the site's YAML expands past {} MiB",
                MAX_PARSED_BYTES >> 20
            ))),
        };
        check()?;
        let documents = parse()?;
        self.parsed_bytes
            .set(self.parsed_bytes.get() + yaml::weight(&documents));
        check()?;
        Ok(documents)
    }

    pub fn document(&self, path: &str) -> Result<Node, Problem> {
        yaml::single_document(self.documents(path)?.to_vec())
            .map_err(|problem| problem.in_file(path))
    }

    /// A file that must never be in Git as plain text.
    pub fn secret_document(&self, path: &str) -> Result<Node, Problem> {
        let document = self.document(path)?;
        self.require_encryption(path).map(|()| document)
    }

    pub fn require_encryption(&self, path: &str) -> Result<(), Problem> {
        if !self.is_encrypted(path) {
            let hint = format!(
                "run `sops encrypt --in-place {path}`; if it was pushed like this, replace its secrets"
            );
            return Err(Problem::new("this secrets file is not encrypted")
                .in_file(path)
                .hint(hint));
        }
        Ok(())
    }

    /// Files that are named as if they were encrypted. Those that the site reads secrets from are
    /// errors besides.
    pub fn unencrypted_secrets(&self) -> impl Iterator<Item = Problem> {
        let is_named_so = |path: &&String| {
            let name = path
                .rsplit('/')
                .next()
                .and_then(|name| name.rsplit_once('.'));
            name.and_then(|(stem, _)| stem.strip_suffix(".sops"))
                .is_some_and(|stem| !stem.is_empty())
        };
        self.tree
            .files
            .keys()
            .filter(is_named_so)
            .filter_map(|path| self.require_encryption(path).err())
    }

    /// None if the file is sealed.
    pub fn text(&self, path: &str) -> Result<Option<Zeroizing<String>>, Problem> {
        let bytes = self.bytes(path)?;
        let plain = match self.keys {
            _ if self.is_sealed(path) => return Ok(None),
            Some(keys) if kedge_sops::is_encrypted(path, bytes) => {
                kedge_sops::plain_bytes(path, bytes, keys)
            }
            _ => Ok(Zeroizing::new(bytes.to_vec())),
        };
        let text = plain.and_then(|plain| Ok(Zeroizing::new(yaml::text(&plain)?.to_owned())));
        text.map(Some).map_err(|problem| problem.in_file(path))
    }

    /// None if the file is sealed.
    pub fn version<T: FromStr<Err = &'static str>>(
        &self,
        path: &str,
    ) -> Result<Option<T>, Problem> {
        self.text(path)?
            .map(|text| version_in(&text).map_err(|problem| problem.in_file(path)))
            .transpose()
    }

    /// In PEM. None if the file is sealed.
    pub fn certificates(&self, path: &str) -> Result<Option<String>, Problem> {
        let Some(pem) = self.text(path)? else {
            return Ok(None);
        };
        check_authority(&pem)
            .map(|()| Some(pem.to_string()))
            .map_err(|problem| problem.in_file(path))
    }

    /// The value at a dotted path. None if it exists but is sealed.
    pub fn secret(&self, path: &str, name: &str) -> Result<Option<SecretString>, Problem> {
        let missing = || {
            Problem::new(format!("{path} has no secret `{name}`"))
                .hint("add it with `kedge secret set`")
        };
        if !self.has(path) {
            return Err(missing());
        }
        let document = self.secret_document(path)?;
        let value = document
            .get(name)
            .or_else(|| document.at(&name.split('.').collect::<Vec<_>>()));
        let text = value.ok_or_else(missing)?.as_text();
        let text = text.ok_or_else(|| {
            Problem::new(format!(
                "the secret `{name}` in {path} is not a single value"
            ))
        })?;
        Ok((!self.is_sealed(path)).then(|| text.into()))
    }
}

pub fn check_authority(pem: &str) -> Result<(), Problem> {
    if pem.contains("PRIVATE KEY") {
        let hint = "keep only the certificates; if it was pushed like this, replace the key";
        return Err(Problem::new("holds a private key").hint(hint));
    }
    CertificateDer::from_pem_slice(pem.as_bytes())
        .map(drop)
        .map_err(|_| Problem::new("expected a certificate in PEM"))
}

fn version_in<T: FromStr<Err = &'static str>>(text: &str) -> Result<T, Problem> {
    if let Some(problem) = yaml::conflict_marker(text) {
        return Err(problem);
    }
    let words = (1..)
        .zip(text.lines())
        .map(|(number, line)| (number, line.split('#').next().unwrap_or(line).trim()));
    match words
        .filter(|(_, word)| !word.is_empty())
        .collect::<Vec<_>>()[..]
    {
        [(line, word)] => word
            .trim_matches(['"', '\''])
            .parse()
            .map_err(|why: &str| Problem::new(why).at_line(line)),
        [] => Err(Problem::new("the file holds no version")),
        [_, (line, _), ..] => {
            Err(Problem::new("a version file holds one version, on one line").at_line(line))
        }
    }
}
