//! The SOPS file format, on age. No I/O.
//!
//! Every error names the file and the cause, and never a value.

mod cipher;
mod creation;
mod file;
mod formats;
mod keys;
mod metadata;
mod number;
mod rule;
mod shamir;
mod tree;

pub use creation::Creation;
pub use file::{Draft, MAX_FILE_BYTES};
pub use keys::{Encrypting, Keys, encrypt_stream, encrypting, generate_key};

use zeroize::Zeroizing;

use file::Sealed;
use formats::Format;
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_base::yaml::{Flavor, Node};
use tree::Entry;

/// Whether sops wrote this file. A damaged one counts, so that its ciphertext is never taken for a
/// value.
pub fn is_encrypted(path: &str, bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    if !text.contains(cipher::PREFIX) {
        return false;
    }
    let format = Format::of(path);
    match format.read(bytes) {
        Ok(documents) => documents.iter().flatten().any(Entry::holds_ciphertext),
        Err(_) => format != Format::Binary || text.contains(r#""data": "ENC["#),
    }
}

/// The decrypted documents, as a YAML reader would see them in the output of `sops -d`.
pub fn documents(path: &str, bytes: &[u8], keys: &Keys) -> Result<Vec<Node>, Problem> {
    documents_as(path, bytes, keys, Flavor::Usual)
}

/// The flavor decides only what `<<` does. The values have the types that sops gave them.
pub fn documents_as(
    path: &str,
    bytes: &[u8],
    keys: &Keys,
    flavor: Flavor,
) -> Result<Vec<Node>, Problem> {
    with_file_name(path, || {
        tree::to_nodes(&Sealed::read(Format::of(path), bytes)?.open(keys)?, flavor)
    })
}

/// The decrypted file in its own format, comments included.
pub fn plain_bytes(path: &str, bytes: &[u8], keys: &Keys) -> Result<Zeroizing<Vec<u8>>, Problem> {
    let format = Format::of(path);
    with_file_name(path, || {
        format.write_plain(&Sealed::read(format, bytes)?.open(keys)?)
    })
}

/// The first document as JSON, as `sops -d --output-type json` prints it, and how many documents
/// that leaves out.
pub fn plain_json(
    path: &str,
    bytes: &[u8],
    keys: &Keys,
) -> Result<(Zeroizing<Vec<u8>>, usize), Problem> {
    with_file_name(path, || {
        let documents = Sealed::read(Format::of(path), bytes)?.open(keys)?;
        Ok((
            Format::Json.write_plain(&documents)?,
            documents.len().saturating_sub(1),
        ))
    })
}

/// The documents without a key: each encrypted value is a placeholder of its type, and nothing is
/// authenticated.
pub fn shape(path: &str, bytes: &[u8]) -> Result<Vec<Node>, Problem> {
    with_file_name(path, || {
        tree::to_nodes(
            &Sealed::read(Format::of(path), bytes)?.shape()?,
            Flavor::Usual,
        )
    })
}

/// A new YAML file that each of the recipients can decrypt.
pub fn encrypt_yaml(
    documents: &[Node],
    recipients: &[String],
    now: Time,
) -> Result<String, Problem> {
    Ok(Draft::create(
        Format::Yaml,
        documents,
        &Creation::for_recipients(recipients),
    )?
    .seal(now)?
    .0)
}

/// A file to be written for the first time, in the format that its name gives.
pub fn create(path: &str, documents: &[Node], creation: &Creation) -> Result<Draft, Problem> {
    with_file_name(path, || {
        Draft::create(Format::of(path), documents, creation)
    })
}

/// An existing file, authenticated and ready to be changed.
pub fn edit(path: &str, bytes: &[u8], keys: &Keys) -> Result<Draft, Problem> {
    with_file_name(path, || Sealed::read(Format::of(path), bytes)?.edit(keys))
}

fn with_file_name<T>(path: &str, work: impl FnOnce() -> Result<T, Problem>) -> Result<T, Problem> {
    work().map_err(|problem| problem.in_file(path))
}
