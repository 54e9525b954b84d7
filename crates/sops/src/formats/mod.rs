//! The containers that sops writes, chosen by a file's extension as sops chooses them.

mod dotenv;
mod json;
mod yaml_read;
mod yaml_write;

use zeroize::Zeroizing;

use super::MAX_FILE_BYTES;
use super::tree::{Document, Entry, Item};
use kedge_base::problem::Problem;
use kedge_base::yaml;

const METADATA_KEY: &str = "sops";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Yaml,
    Json,
    Dotenv,
    Ini,
    /// Any content, as the one value `data` of a JSON file.
    Binary,
}

/// What a rewrite keeps, so that its diff shows only the change.
#[derive(Default)]
pub struct Layout {
    spaces: Option<usize>,
    crlf: bool,
}

impl Layout {
    pub fn of(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let indents = text
            .lines()
            .filter(|line| !line.trim().is_empty() && !line.trim_start().starts_with('#'));
        let indents = indents.map(|line| line.len() - line.trim_start_matches(' ').len());
        Self {
            spaces: indents.filter(|spaces| (2..10).contains(spaces)).min(),
            crlf: text.ends_with("\r\n"),
        }
    }
}

impl Format {
    pub fn of(path: &str) -> Self {
        match path.rsplit_once('.') {
            Some((_, "yaml" | "yml")) => Self::Yaml,
            Some((_, "json")) => Self::Json,
            Some((_, "env")) => Self::Dotenv,
            Some((_, "ini")) => Self::Ini,
            _ => Self::Binary,
        }
    }

    pub fn read(self, bytes: &[u8]) -> Result<Vec<Document>, Problem> {
        if bytes.len() > MAX_FILE_BYTES {
            return Err(Problem::new(format!(
                "is larger than the limit of {} MiB",
                MAX_FILE_BYTES >> 20
            )));
        }
        let text = yaml::text(bytes)?;
        if let Some((line, _)) = (1..)
            .zip(text.lines())
            .find(|(_, line)| line.starts_with("<<<<<<<"))
        {
            let hint =
                "keep one side of the merge whole, then redo the other side's change with sops";
            return Err(Problem::new("holds Git conflict markers")
                .at_line(line)
                .hint(hint));
        }
        match self {
            Self::Yaml => yaml_read::read(text),
            Self::Json => Ok(vec![json::read(text)?]),
            Self::Binary => Ok(vec![json::read(text).map_err(|problem| {
                problem.hint("sops takes a file that is not named .yaml, .yml, .json or .env for binary data in JSON")
            })?]),
            Self::Dotenv => Ok(vec![dotenv::read(text)?]),
            Self::Ini => Err(no_ini()),
        }
    }

    /// Every YAML document repeats the metadata, and only the first copy counts.
    pub fn take_metadata(self, documents: &mut [Document]) -> Result<Vec<Entry>, Problem> {
        let mut copies = Vec::new();
        for document in documents {
            copies.push(match self {
                Self::Dotenv => dotenv::take_metadata(document)?,
                _ => document
                    .extract_if(.., |entry| entry.has_key(METADATA_KEY))
                    .last()
                    .map(|entry| entry.item),
            });
        }
        match copies.into_iter().next().flatten() {
            Some(Item::Map(entries)) => Ok(entries),
            _ => Err(Problem::new("is not a SOPS file: it has no `sops` metadata")
                .hint("encrypt it with `sops encrypt --in-place`, or restore it from Git if it was encrypted")),
        }
    }

    pub fn write_plain(self, documents: &[Document]) -> Result<Zeroizing<Vec<u8>>, Problem> {
        if self != Self::Binary {
            return Ok(Zeroizing::new(
                self.write(documents, &Layout::default())?
                    .as_bytes()
                    .to_vec(),
            ));
        }
        match documents
            .iter()
            .flatten()
            .find(|entry| entry.has_key("data"))
            .map(|entry| &entry.item)
        {
            Some(Item::Bytes(bytes)) => Ok(bytes.clone()),
            Some(Item::Scalar(scalar)) if scalar.kind() == yaml::Kind::Str => {
                Ok(Zeroizing::new(scalar.text().into()))
            }
            _ => Err(
                Problem::new("has no `data` value, which a binary file needs")
                    .hint("rename it to end in .json"),
            ),
        }
    }

    pub fn write_sealed(
        self,
        mut documents: Vec<Document>,
        metadata: Vec<Entry>,
        layout: &Layout,
    ) -> Result<String, Problem> {
        if self != Self::Yaml && documents.len() > 1 {
            return Err(
                Problem::new("cannot hold several documents").hint("use a name that ends in .yaml")
            );
        }
        let metadata = Entry::keyed(METADATA_KEY, Item::Map(metadata));
        for document in &mut documents {
            for key in document.iter().filter_map(|entry| entry.key.as_deref()) {
                let is_reserved = if self == Self::Dotenv {
                    key.starts_with(dotenv::METADATA_PREFIX)
                } else {
                    key == METADATA_KEY
                };
                if is_reserved {
                    return Err(Problem::new(format!(
                        "cannot hold the key `{key}`, which sops keeps for itself"
                    )));
                }
                if self == Self::Binary && key != "data" {
                    let problem = Problem::new("is binary to sops, so its only key is `data`");
                    return Err(problem.hint("use a name that ends in .yaml, .json or .env"));
                }
            }
            match self {
                Self::Dotenv => dotenv::flatten(METADATA_KEY, &metadata.item, "_", document),
                _ => document.push(metadata.clone()),
            }
        }
        let text = self.write(&documents, layout)?;
        Ok(if layout.crlf {
            text.replace('\n', "\r\n")
        } else {
            text.to_string()
        })
    }

    fn write(self, documents: &[Document], layout: &Layout) -> Result<Zeroizing<String>, Problem> {
        let first = documents.first().map(Vec::as_slice).unwrap_or_default();
        // Growing would leave copies that are never wiped; most files fit.
        let mut out = Zeroizing::new(String::with_capacity(64 << 10));
        match self {
            Self::Yaml => yaml_write::write(&mut out, documents, layout.spaces.unwrap_or(4)),
            Self::Json | Self::Binary => {
                json::write(
                    &mut out,
                    first,
                    &layout
                        .spaces
                        .map_or("\t".into(), |spaces| " ".repeat(spaces)),
                )?;
            }
            Self::Dotenv => dotenv::write(&mut out, first)?,
            Self::Ini => return Err(no_ini()),
        }
        Ok(out)
    }
}

fn no_ini() -> Problem {
    Problem::new("is in the INI format of sops, which kedge does not handle")
        .hint("encrypt it under a name ending in .bin")
}
