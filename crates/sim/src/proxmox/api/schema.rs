//! Checks parameters before a handler runs. Nothing is coerced and no default is filled in.

use super::Error;
use super::routes::Route;
use crate::Pve;
use crate::proxmox::{Section, property};

pub const ANY_TEXT: Kind = Kind::Text(usize::MAX);
pub const NATURAL: Kind = Kind::Integer(0, i64::MAX);
pub const POSITIVE: Kind = Kind::Integer(1, i64::MAX);

#[derive(Clone, Copy)]
pub enum Kind {
    Boolean,
    Integer(i64, i64),
    /// From zero up to so much.
    Number(f64),
    /// Up to so many characters.
    Text(usize),
    /// Words apart by spaces.
    OneOf(&'static str),
    Format(Format),
    ListOf(Format),
    /// A property string, and the key of a value that comes without one.
    Properties(&'static [&'static [Parameter]], &'static str),
}

/// What such a value is called, and how to tell one.
#[derive(Clone, Copy)]
pub struct Format(pub &'static str, pub fn(&str) -> bool);

#[derive(Clone, Copy)]
pub struct Parameter {
    /// Several, apart by spaces, if they are alike.
    names: &'static str,
    pub kind: Kind,
    required: bool,
    since: Pve,
    /// For `net0` to `net31`, 32.
    slots: Option<u8>,
}

pub const fn optional(names: &'static str, kind: Kind) -> Parameter {
    Parameter {
        names,
        kind,
        required: false,
        since: Pve::V8,
        slots: None,
    }
}

pub const fn required(name: &'static str, kind: Kind) -> Parameter {
    Parameter {
        required: true,
        ..optional(name, kind)
    }
}

pub const fn numbered(name: &'static str, slots: u8, kind: Kind) -> Parameter {
    Parameter {
        slots: Some(slots),
        ..optional(name, kind)
    }
}

pub const fn new_in_9(names: &'static str, kind: Kind) -> Parameter {
    Parameter {
        since: Pve::V9,
        ..optional(names, kind)
    }
}

pub fn find(table: &[&'static [Parameter]], key: &str, version: Pve) -> Option<&'static Parameter> {
    table
        .iter()
        .copied()
        .flatten()
        .filter(|known| known.since <= version)
        .find(|known| match known.slots {
            None => known.names.split(' ').any(|name| name == key),
            Some(slots) => key
                .strip_prefix(known.names)
                .is_some_and(|slot| (0..slots).any(|n| n.to_string() == slot)),
        })
}

pub fn validate(route: &Route, parameters: &Section, version: Pve) -> Result<(), Error> {
    let mut parameter_errors = parameter_errors(route.parameters, parameters, version);
    if route.path.ends_with("/config")
        && parameters.contains_key("force")
        && !parameters.contains_key("delete")
    {
        parameter_errors.insert(
            "force".to_owned(),
            "missing property - 'force' requires this property".to_owned(),
        );
    }
    if parameter_errors.is_empty() {
        Ok(())
    } else {
        Err(Error::fields(parameter_errors))
    }
}

fn parameter_errors(table: &[&'static [Parameter]], values: &Section, version: Pve) -> Section {
    let missing = table
        .iter()
        .copied()
        .flatten()
        .filter(|known| known.required && !values.contains_key(known.names));
    let missing = missing.map(|known| {
        (
            known.names.to_owned(),
            "property is missing and it is not optional".to_owned(),
        )
    });
    let wrong = values.iter().filter_map(|(key, value)| {
        let unknown =
            "property is not defined in schema and the schema does not allow additional properties";
        let known = find(table, key, version).ok_or_else(|| unknown.to_owned());
        Some((
            key.clone(),
            known
                .and_then(|known| check(known.kind, value, version))
                .err()?,
        ))
    });
    missing.chain(wrong).collect()
}

fn check(kind: Kind, value: &str, version: Pve) -> Result<(), String> {
    let mistyped = |name| format!("type check ('{name}') failed - got '{value}'");
    let unlike = |name| format!("invalid format - value does not look like a valid {name}\n");
    match kind {
        Kind::Boolean if !matches!(value, "0" | "1") => Err(mistyped("boolean")),
        Kind::Number(most) => match value.parse::<f64>().map_err(|_| mistyped("number"))? {
            number if (0.0..=most).contains(&number) => Ok(()),
            _ => Err("value is out of range".to_owned()),
        },
        Kind::Integer(least, most) => {
            match value.parse::<i64>().map_err(|_| mistyped("integer"))? {
                number if number < least => {
                    Err(format!("value must have a minimum value of {least}"))
                }
                number if number > most => {
                    Err(format!("value must have a maximum value of {most}"))
                }
                _ => Ok(()),
            }
        }
        Kind::Text(most) if value.chars().count() > most => {
            Err(format!("value may only be {most} characters long"))
        }
        Kind::OneOf(words) if !words.split(' ').any(|word| word == value) => Err(format!(
            "value '{value}' does not have a value in the enumeration '{}'",
            words.replace(' ', ", ")
        )),
        Kind::Format(Format(name, fits)) if !fits(value) => Err(unlike(name)),
        Kind::ListOf(Format(name, fits)) if !property::list(value).all(fits) => Err(unlike(name)),
        Kind::Properties(table, default_key) => {
            check_properties(table, default_key, value, version)
                .map_err(|why| format!("invalid format - {why}\n"))
        }
        _ => Ok(()),
    }
}

fn check_properties(
    table: &[&'static [Parameter]],
    default_key: &str,
    text: &str,
    version: Pve,
) -> Result<(), String> {
    let mut fields = Section::new();
    for part in text.split(',').filter(|part| !part.trim().is_empty()) {
        let (key, mut value) = part.split_once('=').unwrap_or((default_key, part));
        if key.is_empty() {
            return Err("value without key, but schema does not define a default key".to_owned());
        }
        if value.is_empty() || value.contains(['\n', '\0']) {
            return Err("missing key in comma-separated list property".to_owned());
        }
        if find(table, key, version).is_some_and(|known| matches!(known.kind, Kind::Boolean)) {
            value = property::boolean(value).map_or(value, |flag| if flag { "1" } else { "0" });
        }
        if fields.insert(key.to_owned(), value.to_owned()).is_some() {
            return Err(format!(
                "duplicate key in comma-separated list property: {key}"
            ));
        }
    }
    match parameter_errors(table, &fields, version).pop_first() {
        Some((key, error)) => Err(format!("format error\n{key}: {}", error.trim_end())),
        None => Ok(()),
    }
}
