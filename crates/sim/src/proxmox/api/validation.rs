//! Checks parameters before a handler runs, in upstream's order and words. Nothing is coerced and
//! no default is filled in.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use regex::bytes::{Regex, RegexBuilder};

use super::schema::{Format, Kind, Parameter, Table, find, is_among, parameters, spelt_out};
use crate::Pve;
use crate::proxmox::{Section, property};

const UNKNOWN: &str =
    "property is not defined in schema and the schema does not allow additional properties";

/// As in Perl, the pattern is anchored without being grouped, and a final newline is let through.
pub fn matches(pattern: &'static str, value: &str) -> bool {
    static COMPILED: Mutex<BTreeMap<&str, Regex>> = Mutex::new(BTreeMap::new());
    let mut compiled = COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
    let regex = compiled.entry(pattern).or_insert_with(|| {
        RegexBuilder::new(&format!("^{pattern}\n?$"))
            .unicode(false)
            .build()
            .expect("the patterns are constants")
    });
    regex.is_match(value.as_bytes())
}

/// By key. Inside a property string, `prefix` is its parameter's name and a dot.
pub fn errors(table: Table, values: &Section, prefix: &str, version: Pve) -> Section {
    let mut errors = Section::new();
    for known in parameters(table, version) {
        if known.is_required && !values.contains_key(known.names) {
            errors.insert(
                format!("{prefix}{}", known.names),
                "property is missing and it is not optional".to_owned(),
            );
        }
    }
    for (key, value) in values {
        let path = format!("{prefix}{key}");
        let Some(known) = find(table, key, version) else {
            errors.insert(path, UNKNOWN.to_owned());
            continue;
        };
        if let Some(other) = known.needs.filter(|other| !values.contains_key(*other)) {
            let why = match version {
                Pve::V8 => format!("missing property - '{path}' requires this property"),
                Pve::V9 => format!("missing property required by '{path}'"),
            };
            errors.insert(format!("{prefix}{other}"), why);
        }
        if !known.is_repeatable {
            errors.extend(
                check(known, &path, value, version)
                    .err()
                    .map(|why| (path, why)),
            );
            continue;
        }
        for (index, item) in value.split('\0').enumerate() {
            let path = format!("{path}[{index}]");
            errors.extend(
                check(known, &path, item, version)
                    .err()
                    .map(|why| (path, why)),
            );
        }
    }
    errors
}

fn as_number(value: &str) -> Option<f64> {
    let is_plain = value
        .bytes()
        .all(|byte| byte.is_ascii_digit() || b"+-.eE".contains(&byte));
    value.parse().ok().filter(|_| is_plain)
}

fn check_kind(kind: Kind, value: &str) -> Result<(), String> {
    let digits = value.strip_prefix(['+', '-']).unwrap_or(value);
    let name = match kind {
        Kind::Boolean if !matches!(value, "0" | "1") => "boolean",
        Kind::Integer if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) => {
            "integer"
        }
        Kind::Number if as_number(value).is_none() => "number",
        _ => return Ok(()),
    };
    Err(format!("type check ('{name}') failed - got '{value}'"))
}

fn check(known: &Parameter, path: &str, value: &str, version: Pve) -> Result<(), String> {
    check_kind(known.kind, value)?;
    let formed = match known.format {
        None => Ok(()),
        Some(Format::One(check)) => check(value),
        Some(Format::List(check)) => property::list(value).try_for_each(check),
        Some(Format::Properties(table, check)) => {
            parse_fields(table, path, value, version).and_then(|fields| check(&fields, version))
        }
    };
    formed.map_err(|why| format!("invalid format - {why}\n"))?;
    if known
        .pattern
        .is_some_and(|pattern| !matches(pattern, value))
    {
        return Err("value does not match the regex pattern".to_owned());
    }
    if value.chars().count() > known.longest {
        return Err(format!(
            "value may only be {} characters long",
            known.longest
        ));
    }

    match (as_number(value), known.least, known.most) {
        (Some(number), _, Some(most)) if number > most as f64 => {
            return Err(format!("value must have a maximum value of {most}"));
        }
        (Some(number), Some(least), _) if number < least as f64 => {
            return Err(format!("value must have a minimum value of {least}"));
        }
        _ => {}
    }
    match known.choices {
        Some(choices) if !is_among(choices, value) => Err(format!(
            "value '{value}' does not have a value in the enumeration '{}'",
            spelt_out(choices).join(", ")
        )),
        _ => Ok(()),
    }
}

fn parse_fields(table: Table, path: &str, text: &str, version: Pve) -> Result<Section, String> {
    let duplicate = |key: &str| format!("duplicate key in comma-separated list property: {key}");
    let mut fields = Section::new();
    for part in text.split(',').filter(|part| !part.trim().is_empty()) {
        let (mut key, mut value) = match part.split_once('=') {
            Some((key, value))
                if !key.is_empty()
                    && !value.is_empty()
                    && !value.trim_end_matches('\n').contains('\n') =>
            {
                (key, value)
            }
            Some(_) => return Err("missing key in comma-separated list property".to_owned()),
            None => {
                let default = parameters(table, version).find(|known| known.is_default_key);
                (
                    default
                        .ok_or("value without key, but schema does not define a default key")?
                        .names,
                    part,
                )
            }
        };
        if let Some((target, named)) = find(table, key, version).and_then(|known| known.alias) {
            if let Some(named) = named
                && fields.insert(named.to_owned(), key.to_owned()).is_some()
            {
                return Err(format!("key alias '{named}' is already defined"));
            }
            if fields.contains_key(target) {
                return Err(format!("key '{target}' is already defined (via alias)"));
            }
            key = target;
        }
        if find(table, key, version).is_some_and(|known| known.kind == Kind::Boolean) {
            value = property::boolean(value).map_or(value, |is_on| if is_on { "1" } else { "0" });
        }
        if fields.insert(key.to_owned(), value.to_owned()).is_some() {
            return Err(duplicate(key));
        }
    }
    let errors = errors(table, &fields, &format!("{path}."), version);
    if errors.is_empty() {
        return Ok(fields);
    }
    let lines = errors.iter().map(|(key, why)| format!("\n{key}: {why}"));
    Err(format!("format error{}", lines.collect::<String>()))
}
