//! Property strings such as `ceph:vm-100-disk-0,size=32G`, lists and sizes.

use super::Section;

const UNITS: [(char, u64); 4] = [
    ('T', 1 << 40),
    ('G', 1 << 30),
    ('M', 1 << 20),
    ('K', 1 << 10),
];

/// Splits a string that has passed validation. A value without a key belongs to `default_key`.
pub fn parse(text: &str, default_key: &str) -> Section {
    let parts = text.split(',').filter(|part| !part.trim().is_empty());
    let pairs = parts.map(|part| part.split_once('=').unwrap_or((default_key, part)));
    pairs
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .collect()
}

/// `head`, then the other fields sorted by key.
pub fn print(head: String, rest: &Section) -> String {
    rest.iter()
        .fold(head, |text, (key, value)| format!("{text},{key}={value}"))
}

pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', ';', ' ', '\t', '\n', '\0'])
        .filter(|item| !item.is_empty())
}

/// Inside a property string a boolean may be a word.
pub fn boolean(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "1" | "on" | "yes" | "true" => Some(true),
        "0" | "off" | "no" | "false" => Some(false),
        _ => None,
    }
}

pub fn is_on(section: &Section, key: &str) -> bool {
    section.get(key).and_then(|value| boolean(value)) == Some(true)
}

pub fn parse_size(text: &str) -> Option<u64> {
    let text = match text.strip_suffix("iB") {
        Some(short) if short.ends_with(['K', 'M', 'G', 'T']) => short,
        _ => text,
    };
    let with_unit = UNITS
        .iter()
        .find_map(|(letter, unit)| Some((text.strip_suffix(*letter)?, *unit)));
    let (number, unit) = with_unit.unwrap_or((text, 1));
    let is_plain = number
        .split('.')
        .all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()));
    if !is_plain {
        return None;
    }
    number
        .parse::<f64>()
        .ok()
        .map(|number| (number * unit as f64) as u64)
}

/// In the largest unit that is exact.
pub fn print_size(bytes: u64) -> String {
    let exact = UNITS.iter().find(|(_, unit)| bytes.is_multiple_of(*unit));
    exact.map_or_else(
        || bytes.to_string(),
        |(letter, unit)| format!("{}{letter}", bytes / unit),
    )
}

/// `scsi` for `scsi12`, and any other key as it is.
pub fn family(key: &str) -> &str {
    key.trim_end_matches(|letter: char| letter.is_ascii_digit())
}
