//! What Talos's Go types say about a config: its kinds, their fields, and how each is read, merged
//! and written.
//!
//! The facts are in the text files beside this one.

mod decode;
mod encode;
mod format;
mod table;

use std::ops::RangeInclusive;

pub use decode::Decoder;
pub use encode::{encode, is_zero};
pub use format::Format;
pub use table::{FILES, RECORDS, kind, kinds, record};

use super::releases::{Feature, NEWEST_LISTED};
use kedge_base::Minor;

/// Which release's rules apply.
#[derive(Debug, Clone, Copy)]
pub struct Dialect {
    /// Decides which kinds and fields exist.
    pub talos: Minor,
    /// Decides how values merge. It follows the contract, so that a Talos upgrade does not change a
    /// config.
    pub tools: Minor,
}

impl Dialect {
    pub const NEWEST: Self = Self::of(NEWEST_LISTED);

    pub const fn of(release: Minor) -> Self {
        Self {
            talos: release,
            tools: release,
        }
    }

    /// Merges as the contract's talosctl does, or as the oldest one that can set an optional field
    /// to its zero value.
    pub fn for_contract(talos: Minor, contract: Minor) -> Self {
        Self {
            talos,
            tools: contract.max(Feature::ZeroValuePatches.since()),
        }
    }
}

#[derive(Debug)]
pub enum Type {
    Text,
    Bool,
    Int(RangeInclusive<i128>),
    /// Text that Talos parses, and writes back in one form.
    Formatted(Format),
    /// One of some words. The first is Go's zero value, or `-` if that has no name.
    Choice(&'static str, Vec<&'static str>),
    /// A free-form map.
    Object,
    /// Command-line arguments: each is text or, from Talos 1.13, a list of text.
    Args,
    /// A Go pointer: absent differs from zero.
    Optional(Box<Type>),
    List(Box<Type>),
    Map(Box<Type>),
    Record(&'static str),
}

/// A Go struct: a kind of document, or a part of one.
#[derive(Debug)]
pub struct Record {
    pub name: &'static str,
    pub is_kind: bool,
    pub since: Minor,
    pub fields: Vec<Field>,
    pub control_plane_only: bool,
    /// Kinds of one group cannot use the same name.
    pub name_group: Option<&'static str>,
    /// If any are listed, the record counts as empty unless one of these fields is set.
    pub needs: Vec<&'static str>,
    pub conflicts: Vec<Conflict>,
}

#[derive(Debug)]
pub struct Field {
    pub name: &'static str,
    pub of: Type,
    pub releases: RangeInclusive<Minor>,
    /// `releases` are those of the rules of merging, and not of the node.
    pub follows_contract: bool,
    /// Written even when empty.
    pub always: bool,
    /// A patch's value takes the place of the old one. With `keys`, that holds for each item.
    pub replace: bool,
    /// List items merge if the first of these fields that the patch's item sets is equal.
    pub keys: Vec<&'static str>,
    pub secret: bool,
}

/// A field of the v1alpha1 document that cannot be set beside a kind.
#[derive(Debug)]
pub struct Conflict {
    pub legacy: Vec<&'static str>,
    /// The only value that conflicts, if not every one does.
    pub only: Option<&'static str>,
    /// The kind's own field that must be set too, if any.
    pub with: Option<&'static str>,
}

impl Record {
    pub fn fields(&self, dialect: Dialect) -> impl Iterator<Item = &Field> {
        self.fields.iter().filter(move |field| field.is_in(dialect))
    }

    pub fn field(&self, name: &str, dialect: Dialect) -> Option<&Field> {
        self.fields
            .iter()
            .find(|field| field.name == name && field.is_in(dialect))
    }
}

impl Field {
    fn is_in(&self, dialect: Dialect) -> bool {
        let release = if self.follows_contract {
            dialect.tools
        } else {
            dialect.talos
        };
        self.releases.contains(&release)
    }
}

impl Type {
    /// The type behind a pointer.
    pub fn pointee(&self) -> &Type {
        match self {
            Self::Optional(inner) => inner,
            other => other,
        }
    }
}
