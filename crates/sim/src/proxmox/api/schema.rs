//! How a route declares its parameters.

use crate::Pve;
use crate::proxmox::Section;

pub type Group = &'static [Parameter];
pub type Table = &'static [Group];
/// Tells what is wrong with a value.
pub type Check = fn(&str) -> Result<(), String>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Boolean,
    Integer,
    Number,
    Text,
}

#[derive(Clone, Copy)]
pub enum Format {
    One(Check),
    List(Check),
    /// Fields apart by commas, and a check of them all together.
    Properties(Table, fn(&Section, Pve) -> Result<(), String>),
}

#[derive(Clone, Copy)]
pub struct Parameter {
    /// Several, apart by spaces, if they are alike. `net[32]` stands for `net0` to `net31`.
    pub names: &'static str,
    pub kind: Kind,
    pub is_required: bool,
    pub only_in: Option<Pve>,
    pub least: Option<i64>,
    pub most: Option<i64>,

    pub longest: usize,
    /// Written as `names` are.
    pub choices: Option<&'static str>,
    pub pattern: Option<&'static str>,
    pub format: Option<Format>,
    pub needs: Option<&'static str>,
    pub is_repeatable: bool,
    pub is_for_root: bool,
    /// In a property string, a value without a key is this one's.
    pub is_default_key: bool,
    /// In a property string: the key that this one stands for, and one that gets this one's name.
    pub alias: Option<(&'static str, Option<&'static str>)>,
}

pub const fn text(names: &'static str) -> Parameter {
    Parameter {
        names,
        kind: Kind::Text,
        is_required: false,
        only_in: None,
        least: None,
        most: None,
        longest: usize::MAX,
        choices: None,
        pattern: None,
        format: None,
        needs: None,
        is_repeatable: false,
        is_for_root: false,
        is_default_key: false,
        alias: None,
    }
}

pub const fn flag(names: &'static str) -> Parameter {
    Parameter {
        kind: Kind::Boolean,
        ..text(names)
    }
}

pub const fn integer(names: &'static str) -> Parameter {
    Parameter {
        kind: Kind::Integer,
        ..text(names)
    }
}

pub const fn number(names: &'static str) -> Parameter {
    Parameter {
        kind: Kind::Number,
        ..text(names)
    }
}

pub const fn alias(names: &'static str, target: &'static str) -> Parameter {
    Parameter {
        alias: Some((target, None)),
        ..text(names)
    }
}

impl Parameter {
    pub const fn required(self) -> Self {
        Self {
            is_required: true,
            ..self
        }
    }

    pub const fn in_8(self) -> Self {
        Self {
            only_in: Some(Pve::V8),
            ..self
        }
    }

    pub const fn in_9(self) -> Self {
        Self {
            only_in: Some(Pve::V9),
            ..self
        }
    }

    pub const fn at_least(self, least: i64) -> Self {
        Self {
            least: Some(least),
            ..self
        }
    }

    pub const fn at_most(self, most: i64) -> Self {
        Self {
            most: Some(most),
            ..self
        }
    }

    pub const fn between(self, least: i64, most: i64) -> Self {
        self.at_least(least).at_most(most)
    }

    pub const fn longest(self, longest: usize) -> Self {
        Self { longest, ..self }
    }

    pub const fn one_of(self, choices: &'static str) -> Self {
        Self {
            choices: Some(choices),
            ..self
        }
    }

    pub const fn like(self, pattern: &'static str) -> Self {
        Self {
            pattern: Some(pattern),
            ..self
        }
    }

    pub const fn is(self, check: Check) -> Self {
        Self {
            format: Some(Format::One(check)),
            ..self
        }
    }

    pub const fn list_of(self, check: Check) -> Self {
        Self {
            format: Some(Format::List(check)),
            ..self
        }
    }

    pub const fn fields(self, table: Table) -> Self {
        self.checked_fields(table, |_, _| Ok(()))
    }

    pub const fn checked_fields(
        self,
        table: Table,
        check: fn(&Section, Pve) -> Result<(), String>,
    ) -> Self {
        Self {
            format: Some(Format::Properties(table, check)),
            ..self
        }
    }

    pub const fn needs(self, other: &'static str) -> Self {
        Self {
            needs: Some(other),
            ..self
        }
    }

    pub const fn repeatable(self) -> Self {
        Self {
            is_repeatable: true,
            ..self
        }
    }

    pub const fn for_root(self) -> Self {
        Self {
            is_for_root: true,
            ..self
        }
    }

    pub const fn default_key(self) -> Self {
        Self {
            is_default_key: true,
            ..self
        }
    }

    /// As in `virtio=MAC`, where the key is itself the value of `key`.
    pub const fn naming(self, key: &'static str, target: &'static str) -> Self {
        Self {
            alias: Some((target, Some(key))),
            ..self
        }
    }
}

/// The stem and the count of a word such as `net[32]`.
fn slots(word: &str) -> Option<(&str, u16)> {
    let (stem, count) = word.strip_suffix(']')?.split_once('[')?;
    Some((stem, count.parse().ok()?))
}

pub fn is_among(words: &str, wanted: &str) -> bool {
    words.split(' ').any(|word| match slots(word) {
        None => word == wanted,
        Some((stem, count)) => wanted.strip_prefix(stem).is_some_and(|slot| {
            slot.parse::<u16>()
                .is_ok_and(|number| number < count && number.to_string() == slot)
        }),
    })
}

pub fn spelt_out(words: &str) -> Vec<String> {
    let mut all = Vec::new();
    for word in words.split(' ') {
        match slots(word) {
            Some((stem, count)) => all.extend((0..count).map(|slot| format!("{stem}{slot}"))),
            None => all.push(word.to_owned()),
        }
    }
    all
}

pub fn parameters(table: Table, version: Pve) -> impl Iterator<Item = &'static Parameter> {
    let all = table.iter().copied().flatten();
    all.filter(move |known| known.only_in.is_none_or(|only| only == version))
}

pub fn find(table: Table, key: &str, version: Pve) -> Option<&'static Parameter> {
    parameters(table, version).find(|known| is_among(known.names, key))
}
