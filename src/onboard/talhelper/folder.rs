//! The files beside a talconfig, read as talhelper reads them: decrypted, and with their variables
//! filled in.

use std::path::Path;

use zeroize::Zeroizing;

use super::talenv;
use super::variables::Variables;
use crate::source::SecretFile;
use kedge_base::problem::{Problem, Problems};
use kedge_base::yaml::{self, Flavor, Node};
use kedge_machineconfig::{Bundle, Origin, Patch};
use kedge_sops::Keys;

const ENDINGS: [&str; 4] = ["yaml", "sops.yaml", "yml", "sops.yml"];

pub struct Folder<'a> {
    talconfig: &'a Path,
    is_talconfig_encrypted: bool,
    keys: &'a Keys,
    pub variables: Variables,
}

pub fn is_template(text: &str) -> bool {
    text.contains("{{")
}

/// Braces in a comment make none.
fn is_patch_template(text: &str) -> bool {
    is_template(text)
        && yaml::documents_with(text, Flavor::Talos)
            .map_or(true, |documents| is_template(&yaml::to_text(&documents)))
}

fn is_encrypted(file: &SecretFile) -> Result<bool, Problem> {
    Ok(kedge_sops::is_encrypted(&file.name, &file.read()?))
}

impl<'a> Folder<'a> {
    /// Gives the talconfig too.
    pub fn open(talconfig: &'a Path, keys: &'a Keys) -> Result<(Self, Node), Problems> {
        let own = SecretFile::new(".".as_ref(), talconfig)?;
        let is_talconfig_encrypted = is_encrypted(&own)?;
        let mut folder = Self {
            talconfig,
            is_talconfig_encrypted,
            keys,
            variables: Variables::default(),
        };
        for file in folder.named("talenv")? {
            let values = talenv::read(&file.plain_text(keys)?);
            let values = values.map_err(|problem| problem.in_file(&file.name))?;
            folder.variables.learn(values, is_encrypted(&file)?);
        }
        let mut document = folder.single(&own)?;
        // talhelper writes it out again before it reads its settings.
        document.each_scalar(&mut yaml::respell);
        folder
            .variables
            .taint(&mut document, is_talconfig_encrypted);
        Ok((folder, document))
    }

    fn file(&self, name: &str) -> Result<SecretFile, Problem> {
        SecretFile::new(
            ".".as_ref(),
            &self
                .talconfig
                .with_file_name("")
                .join(name.trim_start_matches('@').trim()),
        )
    }

    fn named(&self, stem: &str) -> Result<Vec<SecretFile>, Problem> {
        let files = ENDINGS
            .iter()
            .map(|ending| self.file(&format!("{stem}.{ending}")));
        Ok(files
            .collect::<Result<Vec<_>, _>>()?
            .into_iter()
            .filter(SecretFile::exists)
            .collect())
    }

    pub fn bundle(&mut self) -> Result<Option<Bundle>, Problems> {
        let Some(file) = self.named("talsecret")?.into_iter().next() else {
            return Ok(None);
        };
        Ok(Some(
            Bundle::parse(&self.single(&file)?).map_err(|problem| problem.in_file(&file.name))?,
        ))
    }

    fn single(&mut self, file: &SecretFile) -> Result<Node, Problems> {
        Ok(yaml::single_document(self.filled(file)?)
            .map_err(|problem| problem.in_file(&file.name))?)
    }

    /// talhelper fills in the text, so a value may hold YAML of its own.
    fn filled(&mut self, file: &SecretFile) -> Result<Vec<Node>, Problems> {
        let in_file = |problem: Problem| problem.in_file(&file.name);
        let text = yaml::without_comments(&file.plain_text(self.keys)?).map_err(in_file)?;
        let fill = |(number, line)| self.variables.substituted(line, number);
        let filled: String = (1..).zip(text.split_inclusive('\n')).map(fill).collect();
        self.variables.all_were_filled(&file.name)?;
        Ok(yaml::documents_with(&Zeroizing::new(filled), Flavor::Talos).map_err(in_file)?)
    }

    /// Talos's own loader takes a single word for a path, from wherever talhelper is run.
    fn bare_path(&self, entry: &str) -> Result<Option<SecretFile>, Problem> {
        if entry.contains(['\n', ' ']) || entry.starts_with(['@', '[', '{']) {
            return Ok(None);
        }
        let beside = self.file(entry)?;
        let from_here = SecretFile::new(".".as_ref(), entry.as_ref())?;
        Ok(Some(if from_here.exists() {
            from_here
        } else {
            beside
        }))
    }

    /// Text or a path. None for a Go template.
    pub fn patch(
        &mut self,
        entry: &Node,
        place: &str,
        lost: &mut Vec<Problem>,
    ) -> Result<Option<Patch>, Problems> {
        let here = |problem: Problem| {
            Problem {
                line: None,
                ..problem
            }
            .in_file(place)
            .at_line(entry.line)
        };
        let text = entry
            .as_text()
            .ok_or_else(|| here(Problem::new("a patch is text, or `@` and a path")))?;
        let bare = self.bare_path(text)?;
        // Such a file is neither a template nor filled in.
        let is_verbatim = bare.is_some();
        let file = bare.or(text.starts_with('@').then(|| self.file(text)).transpose()?);
        if let Some(file) = file.as_ref().filter(|file| !file.exists()) {
            return Err(here(Problem::new(format!("there is no file {}", file.name))).into());
        }
        let stored = file
            .as_ref()
            .map(|file| file.plain_text(self.keys))
            .transpose()?;
        if !is_verbatim && is_patch_template(stored.as_ref().map_or(text, |stored| stored)) {
            let name = file.map_or(String::new(), |file| format!(" {}", file.name));
            let problem = Problem::new(format!("the patch{name}, which is a Go template"));
            lost.push(here(
                problem.hint("add it again with `${kedge:…}` variables"),
            ));
            return Ok(None);
        }
        let (name, mut documents, is_secret) = match file.as_ref().zip(stored) {
            Some((file, stored)) if is_verbatim => {
                let documents = yaml::documents_with(&stored, Flavor::Talos);
                let documents = documents.map_err(|problem| problem.in_file(&file.name))?;
                (&*file.name, documents, is_encrypted(file)?)
            }
            Some((file, _)) => (&*file.name, self.filled(file)?, is_encrypted(file)?),
            None => {
                let mut documents = yaml::documents_with(text, Flavor::Talos).map_err(here)?;
                for document in documents.iter_mut() {
                    document.each_line(&|_| entry.line);
                }
                (place, documents, self.is_talconfig_encrypted)
            }
        };
        for document in documents.iter_mut() {
            self.variables.taint(document, false);
        }
        let origin = if is_secret {
            Origin::Encrypted
        } else {
            Origin::Plain
        };
        Ok(Some(Patch::verbatim_from(name, documents, origin)?))
    }

    /// Of the file after an `@`. A variable in a comment line is left as it is.
    pub fn content(&mut self, path: &str, fills: bool) -> Result<String, Problems> {
        let file = self.file(path)?;
        let text = file.plain_text(self.keys)?;
        let fill = |(number, line): (u32, &str)| {
            if fills && !line.trim_start().starts_with('#') {
                self.variables.substituted(line, number)
            } else {
                line.to_owned()
            }
        };
        let filled = (1..).zip(text.split_inclusive('\n')).map(fill).collect();
        self.variables.all_were_filled(&file.name).map(|()| filled)
    }
}
