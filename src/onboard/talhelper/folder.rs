//! The files beside a talconfig, read as talhelper reads them: decrypted, and with their variables filled in.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use regex::{Captures, Regex};

use crate::machineconfig::{Bundle, Patch};
use crate::model::Version;
use crate::problem::{Problem, Problems};
use crate::sops::{self, Keys};
use crate::source::SecretFile;
use crate::yaml::{self, Node, Scalar, Value};

const ENDINGS: [&str; 4] = ["yaml", "sops.yaml", "yml", "sops.yml"];
/// `$$`, `$NAME`, or `${NAME}` with any default.
static VARIABLE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?-u)\$(?:\$|(\w+)|\{(\w+)(?::?[-=]((?u:[^}])*))?\})").expect("a constant pattern"));

pub struct Folder<'a> {
    talconfig: &'a Path,
    keys: &'a Keys,
    /// Each with whether it is secret.
    variables: BTreeMap<String, (String, bool)>,
    /// The values used so far that were encrypted, or came from the environment.
    pub secrets: Vec<String>,
}

pub fn is_template(text: &str) -> bool {
    text.contains("{{")
}

impl<'a> Folder<'a> {
    pub fn open(talconfig: &'a Path, keys: &'a Keys) -> Result<Self, Problem> {
        let mut folder = Self { talconfig, keys, variables: BTreeMap::new(), secrets: Vec::new() };
        for file in folder.named("talenv")? {
            let is_secret = sops::is_encrypted(&file.name, &file.read()?);
            for document in file.documents(keys)? {
                let expected = || Problem::new("expected names and their values").in_file(&file.name);
                let entries = document.as_map().ok_or_else(expected)?.iter();
                let texts =
                    entries.filter_map(|(name, value)| Some((name.clone(), (value.as_text()?.into(), is_secret))));
                folder.variables.extend(texts);
            }
        }
        Ok(folder)
    }

    fn file(&self, name: &str) -> Result<SecretFile, Problem> {
        SecretFile::new(".".as_ref(), &self.talconfig.with_file_name("").join(name.trim_start_matches('@').trim()))
    }

    fn named(&self, stem: &str) -> Result<Vec<SecretFile>, Problem> {
        let files = ENDINGS.iter().map(|ending| self.file(&format!("{stem}.{ending}")));
        Ok(files.collect::<Result<Vec<_>, _>>()?.into_iter().filter(SecretFile::exists).collect())
    }

    pub fn talconfig(&mut self) -> Result<Node, Problem> {
        self.single(&SecretFile::new(".".as_ref(), self.talconfig)?)
    }

    pub fn bundle(&mut self) -> Result<Option<Bundle>, Problem> {
        let Some(file) = self.named("talsecret")?.into_iter().next() else { return Ok(None) };
        Bundle::parse(&self.single(&file)?).map(Some).map_err(|problem| problem.in_file(&file.name))
    }

    fn single(&mut self, file: &SecretFile) -> Result<Node, Problem> {
        yaml::single_document(self.filled(file)?).map_err(|problem| problem.in_file(&file.name))
    }

    fn filled(&mut self, file: &SecretFile) -> Result<Vec<Node>, Problem> {
        let mut documents = file.documents(self.keys)?;
        let filled = documents.iter_mut().try_for_each(|document| self.fill(document));
        filled.map(|()| documents).map_err(|problem| problem.in_file(&file.name))
    }

    /// Text, or `@` and a path. None for a Go template.
    pub fn patch(&mut self, entry: &Node, place: &str, lost: &mut Vec<Problem>) -> Result<Option<Patch>, Problems> {
        let here = |problem: Problem| Problem { line: None, ..problem }.in_file(place).at_line(entry.line);
        let text = entry.as_text().ok_or_else(|| here(Problem::new("a patch is text, or `@` and a path")))?;
        let file = text.starts_with('@').then(|| self.file(text)).transpose()?;
        let stored = file.as_ref().map(|file| file.plain_text(self.keys)).transpose()?;
        if is_template(stored.as_ref().map_or(text, |stored| stored)) {
            let problem = Problem::new(format!(
                "the patch{}, which is a Go template",
                file.map_or(String::new(), |it| format!(" {}", it.name))
            ));
            lost.push(here(problem.hint("add it again with `${kedge:…}` variables")));
            return Ok(None);
        }
        let Some(file) = file else {
            let mut documents = yaml::documents(text).map_err(here)?;
            documents.iter_mut().for_each(|document| document.each_line(&|_| entry.line));
            return Patch::verbatim(place, documents).map(Some);
        };
        let patch = Patch::verbatim(&file.name, self.filled(&file)?)?;
        Ok(Some(if sops::is_encrypted(&file.name, &file.read()?) { patch.secret() } else { patch }))
    }

    /// Text as it is, or with `@` that of a file.
    pub fn content(&mut self, text: &str, fills: bool) -> Result<String, Problem> {
        if !text.starts_with('@') {
            return Ok(text.into());
        }
        let file = self.file(text)?;
        match fills {
            true => Ok(yaml::to_text(&self.filled(&file)?).to_string()),
            false => Ok(file.plain_text(self.keys)?.to_string()),
        }
    }

    fn fill(&mut self, node: &mut Node) -> Result<(), Problem> {
        let line = node.line;
        match &mut node.value {
            Value::List(items) => items.iter_mut().try_for_each(|item| self.fill(item))?,
            Value::Map(map) => {
                for (key, mut value) in std::mem::take(map) {
                    self.fill(&mut value)?;
                    map.insert(self.substituted(&key).map_err(|problem| problem.at_line(value.line))?, value);
                }
            }
            Value::Scalar(scalar) if scalar.text().contains('$') => {
                *scalar = Scalar::plain(self.substituted(scalar.text()).map_err(|problem| problem.at_line(line))?);
            }
            Value::Scalar(_) => {}
        }
        Ok(())
    }

    fn substituted(&mut self, text: &str) -> Result<String, Problem> {
        let mut unset = None;
        let filled = VARIABLE.replace_all(text, |found: &Captures| {
            let Some(name) = found.get(1).or(found.get(2)).map(|name| name.as_str()) else { return "$".into() };
            let known = self.variables.get(name).cloned().or_else(|| Some((std::env::var(name).ok()?, true)));
            let Some((value, is_secret)) = known.filter(|(value, _)| !value.is_empty()) else {
                unset = unset.take().or(found.get(3).is_none().then(|| name.to_owned()));
                return found.get(3).map_or("", |default| default.as_str()).into();
            };
            if is_secret && value.parse::<Version>().is_err() && !self.secrets.contains(&value) {
                self.secrets.push(value.clone());
            }
            value
        });
        let problem = |name| {
            Problem::new(format!("the variable {name} is not set")).hint("put it into talenv.yaml, or export it")
        };
        unset.map(problem).map_or(Ok(filled.into_owned()), Err)
    }
}
