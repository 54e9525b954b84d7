//! The one place that reads and writes YAML (and so JSON).
//!
//! Scalars keep their text and are typed as Go's YAML library types them, because sops and talosctl
//! read the same files: `no` is a string, `0644` is 420, and `1.10` stays `1.10` where text is
//! wanted. A file that was written for another program is read in that program's `Flavor`.

mod flavor;
mod go_syntax;
mod merge;
mod node;
mod read;
mod rewrite;
mod scalar;
mod shared;
mod typed;
mod write;

pub use flavor::{Flavor, respell};
pub use merge::merged;
pub use node::{List, Map, Node, Value};
pub use read::{
    conflict_marker, documents, documents_with, may_differ_for_talos, single_document, text,
    weight, without_comments,
};
pub use rewrite::{Place, rewritten};
pub use scalar::{Kind, Scalar, yaml11_boolean};
pub use typed::{boolean, typed, typed_rest};
pub use write::{to_short_text, to_text};
