//! The one place that reads and writes YAML (and so JSON).
//!
//! Scalars keep their text and are typed as Go's YAML library types them, because sops and talosctl
//! read the same files: `no` is a string, `0644` is 420, and `1.10` stays `1.10` where text is
//! wanted.

mod node;
mod read;
mod scalar;
mod typed;
mod write;

pub use node::{Map, Node, Value};
pub use read::{
    Flavor, conflict_marker, documents, documents_with, merged, single_document, text, weight,
};
pub use scalar::{Kind, Scalar, yaml11_boolean};
pub use typed::{boolean, typed, typed_rest};
pub use write::{to_short_text, to_text};
