//! talhelper's `${VARIABLES}`, and which of the values that they give are secret.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex::{Captures, Regex};

use kedge_base::problem::{Problem, Problems};
use kedge_base::yaml::{self, Flavor, Kind, Node, Scalar};
use kedge_model::Version;

/// `$$`, `$NAME`, or `${NAME}` with any operator and the word after it.
static VARIABLE: LazyLock<Regex> = LazyLock::new(|| {
    let name = r"[\pL\p{Nd}_]+";
    Regex::new(&format!(
        r"\$(?:\$|(?<bare>{name})|\{{(?<name>{name})(?<operator>:?[-=+])?(?<word>[^}}\n]*)(?<end>\}})?)"
    ))
    .expect("a constant pattern")
});

#[derive(Default)]
pub struct Variables {
    /// Each with whether it is secret.
    values: BTreeMap<String, (String, bool)>,
    /// The values used so far that were encrypted or came from the environment, and those that hold
    /// one.
    pub secrets: BTreeSet<String>,
    /// Of the file in hand.
    problems: Vec<Problem>,
}

impl Variables {
    pub fn learn(&mut self, values: BTreeMap<String, String>, is_secret: bool) {
        for (name, value) in values {
            self.values.insert(name, (value, is_secret));
        }
    }

    /// One line of a file's text, before it is read as YAML.
    pub fn substituted(&mut self, text: &str, line: u32) -> String {
        let filled = VARIABLE.replace_all(text, |found: &Captures| {
            self.evaluate(found).unwrap_or_else(|problem| {
                self.problems.push(problem.at_line(line));
                String::new()
            })
        });
        filled.into_owned()
    }

    /// By the rules of a8m/envsubst, where they differ from a shell's.
    fn evaluate(&mut self, found: &Captures) -> Result<String, Problem> {
        let part = |name| found.name(name).map(|part| part.as_str());
        let name = match (part("bare"), part("name")) {
            (Some("_"), _) => return Ok("$_".into()),
            (Some(name), _) => return self.value(name),
            (None, Some(name)) => name,
            (None, None) => return Ok("$".into()),
        };
        if part("end").is_none() {
            return Err(Problem::new(format!("`${{{name}` has no closing brace")));
        }
        let word = part("word").unwrap_or_default();
        let Some(operator) = part("operator").filter(|_| !word.is_empty()) else {
            // It ignores what it does not know, such as `%suffix`.
            return self.value(name);
        };
        let set = self.lookup(name).map(|(value, _)| value);
        match (operator, set.as_deref()) {
            ("+" | ":+", None) => Ok(String::new()),
            ("+" | ":+", Some(_)) | (":-" | ":=", Some("")) | (_, None) => self.word(name, word),
            _ => self.value(name),
        }
    }

    /// A variable only if it is nothing else.
    fn word(&mut self, of: &str, word: &str) -> Result<String, Problem> {
        match word.strip_prefix('$') {
            None => Ok(word.to_owned()),
            Some(name)
                if !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_') =>
            {
                self.value(name)
            }
            Some(_) => {
                let problem = Problem::new(format!("talhelper garbles what stands in for {of}"));
                Err(problem.hint("write plain text, or one `$NAME` without braces"))
            }
        }
    }

    fn lookup(&self, name: &str) -> Option<(String, bool)> {
        let from_environment = || Some((std::env::var(name).ok()?, true));
        self.values.get(name).cloned().or_else(from_environment)
    }

    fn value(&mut self, name: &str) -> Result<String, Problem> {
        let Some((value, is_secret)) = self.lookup(name).filter(|(value, _)| !value.is_empty())
        else {
            let problem = Problem::new(format!("the variable {name} is not set"));
            return Err(problem.hint("put it into talenv.yaml, or export it"));
        };
        if is_secret {
            self.keep_readings(&value);
        }
        Ok(value)
    }

    /// YAML may split a value or unescape it, depending on the quotes around it.
    fn keep_readings(&mut self, secret: &str) {
        self.keep_secret(Some(secret));
        for quote in ["", "'", "\""] {
            let read = yaml::documents_with(&format!("{quote}{secret}{quote}"), Flavor::Talos);
            for mut document in read.unwrap_or_default() {
                document.each_scalar(&mut |node| {
                    self.keep_secret(node.as_text());
                    yaml::respell(node);
                    self.keep_secret(node.as_text());
                });
            }
        }
    }

    /// Marks the values that hold a secret, however short that is; or with `is_secret`, all text.
    pub fn taint(&mut self, document: &mut Node, is_secret: bool) {
        document.each_scalar(&mut |node| {
            let scalar = node.as_scalar().filter(|scalar| {
                (is_secret && scalar.kind() == Kind::Str)
                    || self.secrets.iter().any(|it| scalar.text().contains(it))
            });
            self.keep_secret(scalar.map(Scalar::text));
        });
    }

    fn keep_secret(&mut self, value: Option<&str>) {
        self.secrets.extend(
            value
                .filter(|it| !it.is_empty() && it.parse::<Version>().is_err())
                .map(String::from),
        );
    }

    /// Fails for each variable that could not be filled in since the last call.
    pub fn all_were_filled(&mut self, file: &str) -> Result<(), Problems> {
        let problems = Vec::from_iter(self.problems.drain(..).map(|it| it.in_file(file)));
        if problems.is_empty() {
            Ok(())
        } else {
            Err(Problems(problems))
        }
    }
}
