//! Opening a whole file, and sealing a new or changed one.

use sha2::{Digest, Sha256, Sha512};

use super::cipher::{Ciphertext, DataKey, Plain};
use super::formats::{Format, Layout};
use super::metadata::Metadata;
use super::rule::Place;
use super::tree::{Document, Entry, Item};
use super::{Creation, Keys};
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_base::yaml::{Kind, Node, Scalar};

pub const MAX_FILE_BYTES: usize = 16 << 20;
/// Leaves room under the readers' limit on nesting.
const MAX_KEY_DEPTH: usize = 64;

/// A file as it is stored.
pub struct Sealed {
    format: Format,
    layout: Layout,
    documents: Vec<Document>,
    metadata: Metadata,
}

/// A file being changed. What is not set keeps its ciphertext.
pub struct Draft {
    file: Sealed,
    key: DataKey,
}

type Decrypt<'a> = &'a dyn Fn(&Ciphertext, &str) -> Option<Item>;

impl Sealed {
    pub fn read(format: Format, bytes: &[u8]) -> Result<Self, Problem> {
        let mut documents = format.read(bytes)?;
        let entries = format.take_metadata(&mut documents)?;
        Ok(Self {
            format,
            layout: Layout::of(bytes),
            documents,
            metadata: Metadata::read(entries)?,
        })
    }

    pub fn open(&self, keys: &Keys) -> Result<Vec<Document>, Problem> {
        self.open_with(&self.metadata.data_key(keys)?)
    }

    pub fn edit(self, keys: &Keys) -> Result<Draft, Problem> {
        let key = self.metadata.data_key(keys)?;
        self.open_with(&key)?;
        Ok(Draft { file: self, key })
    }

    pub fn shape(&self) -> Result<Vec<Document>, Problem> {
        Ok(self.reveal(&|ciphertext, _| ciphertext.placeholder())?.0)
    }

    fn open_with(&self, key: &DataKey) -> Result<Vec<Document>, Problem> {
        let (documents, mac) = self.reveal(&|ciphertext, place| key.decrypt(ciphertext, place))?;
        self.metadata.check_mac(key, &mac)?;
        Ok(documents)
    }

    /// The plain documents, and the MAC of their values.
    fn reveal(&self, decrypt: Decrypt) -> Result<(Vec<Document>, String), Problem> {
        let Metadata {
            rule,
            mac_only_encrypted,
            ..
        } = &self.metadata;
        let mut hash = Sha512::new();
        if *mac_only_encrypted {
            hash.update(Sha256::digest("sops"));
        }
        let mut documents = self.documents.clone();
        rule.walk(&mut documents, &mut |item, place| {
            if place.encrypted {
                reveal_item(item, place, decrypt)?;
            }
            match item {
                _ if *mac_only_encrypted && !place.encrypted => {}
                Item::Scalar(scalar) => hash.update(&*Plain::of(scalar).bytes),
                Item::Bytes(bytes) => hash.update(&**bytes),
                _ => {}
            }
            Ok(())
        })?;
        Ok((documents, hex::encode_upper(hash.finalize())))
    }
}

fn reveal_item(item: &mut Item, place: &Place, decrypt: Decrypt) -> Result<(), Problem> {
    let refuse = |cause, hint| {
        Problem::new(format!("the value of `{}` {cause}", place.name()))
            .at_line(place.line)
            .hint(hint)
    };
    match item {
        // A comment that does not decrypt was typed in afterwards, and stays as it is.
        Item::Comment { text, .. } => {
            let plain = Ciphertext::parse(text)
                .and_then(|ciphertext| decrypt(&ciphertext, &place.binding()));
            if let Some(Item::Comment { text: plain, .. }) = plain {
                *text = plain;
            }
        }
        Item::Scalar(scalar) if scalar.text().is_empty() => {}
        Item::Scalar(scalar) if !scalar.text().starts_with("ENC[") => {
            return Err(refuse(
                "is not encrypted",
                "take it out of the file, then add it with `kedge secret set`",
            ));
        }
        Item::Scalar(scalar) => {
            let plain = Ciphertext::parse(scalar.text())
                .and_then(|ciphertext| decrypt(&ciphertext, &place.binding()));
            let cause = "does not decrypt: it was changed, renamed or moved without sops";
            *item = plain.ok_or_else(|| refuse(cause, "restore the file from Git"))?;
        }
        _ => {}
    }
    Ok(())
}

impl Draft {
    pub(super) fn create(
        format: Format,
        documents: &[Node],
        creation: &Creation,
    ) -> Result<Self, Problem> {
        let document = |node: &Node| match Item::from_node(node, Item::Added) {
            Item::Map(entries) => Ok(entries),
            _ => Err(Problem::new(format!(
                "cannot hold {} as a document: sops needs a map",
                node.describe()
            ))),
        };
        let mut documents = documents
            .iter()
            .map(document)
            .collect::<Result<Vec<_>, _>>()?;
        if documents.is_empty() {
            documents.push(Document::new());
        }
        let key = DataKey::generate();
        let metadata = Metadata::create(creation, &key)?;
        Ok(Self {
            file: Sealed {
                format,
                layout: Layout::default(),
                documents,
                metadata,
            },
            key,
        })
    }

    /// Sets one value of the first document, making the maps that lead to it. Says whether it
    /// replaced one.
    ///
    /// In a list, a key is the position of an item, from 0.
    pub fn set(&mut self, keys: &[&str], value: Scalar) -> Result<bool, Problem> {
        if keys.is_empty() || keys.len() > MAX_KEY_DEPTH {
            return Err(Problem::new(format!(
                "a key has from 1 to {MAX_KEY_DEPTH} parts"
            )));
        }
        let mut root = Item::Map(std::mem::take(&mut self.file.documents[0]));
        let outcome = set(&mut root, keys, 0, value);
        if let Item::Map(document) = root {
            self.file.documents[0] = document;
        }
        outcome
    }

    /// The file's text. `is_public` names the values that its rule may leave unencrypted.
    pub fn seal_all_but(self, is_public: fn(&str) -> bool, now: Time) -> Result<String, Problem> {
        let (text, clear) = self.seal(now)?;
        let Some(key) = clear.iter().find(|key| !is_public(key)) else {
            return Ok(text);
        };
        Err(Problem::new(format!(
            "is not written: its suffix or regex rule would leave `{key}` unencrypted"
        ))
        .hint("use a key that the rule encrypts, or a file with another rule in .sops.yaml"))
    }

    /// The file's text, and the names of the new values that its rule leaves unencrypted.
    pub fn seal(self, now: Time) -> Result<(String, Vec<String>), Problem> {
        let Self { mut file, key } = self;
        let mut clear = Vec::new();
        file.metadata
            .rule
            .walk(&mut file.documents, &mut |item, place| {
                match item {
                    Item::Added(scalar) if scalar.text().is_empty() => *item = Item::text(""),
                    Item::Added(scalar) if place.encrypted => {
                        *item = Item::text(key.encrypt(&Plain::of(scalar), &place.binding()));
                    }
                    Item::Added(scalar) => {
                        clear.push(place.name());
                        *item = Item::Scalar(scalar.clone());
                    }
                    _ => {}
                }
                Ok(())
            })?;
        let (_, mac) = file.reveal(&|ciphertext, place| key.decrypt(ciphertext, place))?;
        let metadata = file.metadata.stamped(&key, &mac, now);
        let text = file
            .format
            .write_sealed(file.documents, metadata, &file.layout)?;
        // A secret may have no other copy, so nothing leaves here that does not read back.
        let unreadable = |problem: Problem| {
            Problem::new(format!("is left as it was: the result {}", problem.message))
        };
        Sealed::read(file.format, text.as_bytes())
            .and_then(|file| file.open_with(&key))
            .map_err(unreadable)?;
        Ok((text, clear))
    }
}

fn set(item: &mut Item, keys: &[&str], depth: usize, value: Scalar) -> Result<bool, Problem> {
    let name = keys[..depth].join(".");
    let vacant = match item {
        Item::Scalar(scalar) | Item::Added(scalar) => scalar.kind() == Kind::Null,
        _ => false,
    };
    let Some(key) = keys.get(depth) else {
        if matches!(item, Item::List(entries) | Item::Map(entries) if !entries.is_empty()) {
            let hint = format!("name one value under it, as in `{name}.KEY`");
            return Err(
                Problem::new(format!("`{name}` holds other values, which would be lost"))
                    .hint(hint),
            );
        }
        *item = Item::Added(value);
        return Ok(!vacant);
    };
    if vacant {
        *item = Item::Map(Vec::new());
    }
    let entry = match item {
        Item::Map(entries) => {
            let position = entries
                .iter()
                .position(|entry| entry.has_key(key))
                .unwrap_or_else(|| {
                    entries.push(Entry::keyed(*key, Item::Added(Scalar::plain(""))));
                    entries.len() - 1
                });
            &mut entries[position]
        }
        Item::List(entries) => {
            // An encrypted comment in a list looks like an item, and does not count.
            let comment = |item: &Item| matches!(item, Item::Scalar(text) if text.text().ends_with(",type:comment]"));
            let mut items = entries
                .iter_mut()
                .filter(|entry| !entry.item.is_comment() && !comment(&entry.item));
            let item = key.parse().ok().and_then(|position| items.nth(position));
            item.ok_or_else(|| {
                Problem::new(format!("`{name}` is a list, and has no item `{key}`"))
            })?
        }
        _ => {
            return Err(Problem::new(format!(
                "`{name}` holds a value, so it cannot hold the key `{key}`"
            )));
        }
    };
    set(&mut entry.item, keys, depth + 1, value)
}
