//! One of kedge's own files, able to say on which line a key is and to follow what a key refers to.

use std::str::FromStr;

use secrecy::SecretString;

use super::files::{Files, SECRETS_FILE, normalize};
use super::format::Secret;
use kedge_base::problem::Problem;
use kedge_base::yaml::{self, Node};
use kedge_model::{Pin, Upstream, Version};

pub struct Source<'a> {
    pub files: &'a Files<'a>,
    pub path: String,
    pub root: Node,
    pub is_encrypted: bool,
    /// The keys that lead to `root`, each with its dot.
    above: String,
}

impl<'a> Source<'a> {
    pub fn open(files: &'a Files<'a>, path: &str) -> Result<Self, Problem> {
        Ok(Self {
            files,
            path: path.to_owned(),
            root: files.document(path)?,
            is_encrypted: files.is_encrypted(path),
            above: String::new(),
        })
    }

    /// The part of the file below a key.
    pub fn within(&self, key: &[&str]) -> Self {
        let root = Node {
            line: self.root.line_of(key),
            ..self.root.at(key).cloned().unwrap_or_else(Node::null)
        };
        Self {
            files: self.files,
            path: self.path.clone(),
            root,
            is_encrypted: self.is_encrypted,
            above: format!("{}{}.", self.above, key.join(".")),
        }
    }

    /// Whether what is under a top-level key has no fault.
    pub fn holds<T: serde::de::DeserializeOwned>(&self, key: &str) -> bool {
        self.root
            .get(key)
            .is_some_and(|node| yaml::typed::<T>(node).is_ok())
    }

    pub fn at(&self, key: &[&str]) -> Option<&Node> {
        self.root.at(key).filter(|node| !node.is_null())
    }

    pub fn problem(&self, key: &[&str], message: impl std::fmt::Display) -> Problem {
        self.place(
            key,
            Problem::new(format!("{}{}: {message}", self.above, key.join("."))),
        )
    }

    /// Puts a problem that has no file of its own at this key.
    pub fn place(&self, key: &[&str], problem: Problem) -> Problem {
        match problem.file {
            Some(_) => problem,
            None => problem.in_file(&self.path).at_line(self.root.line_of(key)),
        }
    }

    /// Reads the file that a key names.
    pub fn follow<T>(
        &self,
        key: &[&str],
        path: &str,
        read: impl FnOnce(&str) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        normalize(path)
            .and_then(|path| read(&path))
            .map_err(|problem| self.place(key, problem))
    }

    /// A literal, or `{file: PATH}`. None if that file is sealed.
    pub fn version<T: FromStr<Err = &'static str>>(
        &self,
        key: &[&str],
    ) -> Result<Option<T>, Problem> {
        let node = self
            .at(key)
            .ok_or_else(|| self.problem(key, "a version is needed, and is never defaulted"))?;
        if let Some(text) = node.as_text() {
            return text
                .parse()
                .map(Some)
                .map_err(|expected| self.problem(key, expected));
        }
        let path = node
            .as_map()
            .filter(|map| map.len() == 1)
            .and_then(|map| map.get("file")?.as_text());
        let path = path.ok_or_else(|| self.problem(key, "expected a version, or {file: PATH}"))?;
        self.follow(key, path, |path| self.files.version(path))
    }

    /// Where the `version` under a top-level key is.
    pub fn pin(&self, key: &'static str, version: &Version, upstream: Upstream) -> Option<Pin> {
        let (path, key) = match self.at(&[key, "version", "file"]) {
            Some(file) => (normalize(file.as_text()?).ok()?, None),
            None => (self.path.clone(), Some(key)),
        };
        Some(Pin {
            path,
            key,
            version: version.to_string(),
            upstream,
            only_for: None,
        })
    }

    /// None if the secret's file is sealed.
    pub fn secret(
        &self,
        key: &[&str],
        reference: &Secret,
    ) -> Result<Option<SecretString>, Problem> {
        let file = reference
            .file
            .clone()
            .map_or_else(|| self.files.default_path(SECRETS_FILE), Ok);
        self.follow(
            key,
            &file.map_err(|problem| self.place(key, problem))?,
            |file| self.files.secret(file, &reference.secret),
        )
    }

    /// A literal or `{secret: NAME}`, and whether it is the latter. A sealed secret is empty.
    pub fn text_or_secret(&self, key: &[&str]) -> Result<(SecretString, bool), Problem> {
        let expected = || self.problem(key, "expected text, or {secret: NAME}");
        let node = self.at(key).ok_or_else(expected)?;
        if let Some(text) = node.as_text() {
            return Ok((text.into(), false));
        }
        let reference = yaml::typed(node).map_err(|_| expected())?;
        Ok((self.secret(key, &reference)?.unwrap_or_default(), true))
    }
}
