//! YAML with comments, laid out as sops lays it out, so that a rewrite touches only the lines that
//! changed.

use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use regex::Regex;
use zeroize::Zeroizing;

use crate::number;
use crate::tree::{self, Document, Entry, Item};
use kedge_base::yaml::{Kind, Scalar};

/// Text that YAML 1.1 takes for a boolean or a base-60 number.
static OLD_TYPES: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(y|Y|yes|Yes|YES|on|On|ON|n|N|no|No|NO|off|Off|OFF|[-+]?[0-9][0-9_]*(:[0-5]?[0-9])+(\.[0-9_]*)?)$")
        .expect("a constant pattern")
});
/// Text that would be read as syntax without quotes.
static SYNTAX: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"^([ #,\[\]{}&*!|>'"%@`]|[-?]( |$)|---|\.\.\.)|:( |$)| #| $"#)
        .expect("a constant pattern")
});

struct Writer<'a> {
    out: &'a mut String,
    step: usize,
}

pub fn write(out: &mut String, documents: &[Document], step: usize) {
    for (index, document) in documents.iter().enumerate() {
        if index > 0 {
            out.push_str("---\n");
        }
        Writer { out, step }.entries(document, 0, false);
        if tree::values(document).next().is_none() {
            out.push_str("{}\n");
        }
    }
}

impl Writer<'_> {
    /// `after_dash` says that the first line is already begun.
    fn entries(&mut self, entries: &[Entry], column: usize, mut after_dash: bool) {
        let mut trailing = None;
        for (index, entry) in entries.iter().enumerate() {
            let before_scalar = entries
                .get(index + 1)
                .is_some_and(|next| matches!(next.item, Item::Scalar(_)));
            if let Item::Comment { text, inline: true } = &entry.item
                && before_scalar
            {
                trailing = Some(text.as_str());
                continue;
            }
            if !std::mem::take(&mut after_dash) {
                self.out.push_str(&" ".repeat(column));
            }
            match (&entry.item, &entry.key) {
                (Item::Comment { text, .. }, _) => self.comment(text),
                (item, Some(key)) => {
                    if key == "<<" {
                        self.out.push_str("!!merge <<")
                    } else {
                        self.one_line(key)
                    }
                    self.out.push(':');
                    self.value(
                        item,
                        (column / self.step + 1) * self.step,
                        false,
                        trailing.take(),
                    );
                }
                (item, None) => {
                    self.out.push('-');
                    self.value(item, column + 2, true, trailing.take());
                }
            }
        }
    }

    fn comment(&mut self, text: &str) {
        self.out.push('#');
        self.out.extend(text.chars().map(|character| {
            if matches!(character, '\n' | '\r') {
                ' '
            } else {
                character
            }
        }));
        self.out.push('\n');
    }

    fn value(&mut self, item: &Item, column: usize, in_list: bool, comment: Option<&str>) {
        let mut block = "";
        match item {
            Item::List(entries) | Item::Map(entries) if tree::values(entries).next().is_some() => {
                self.out.push(if in_list { ' ' } else { '\n' });
                return self.entries(entries, column, in_list);
            }
            Item::List(entries) | Item::Map(entries) => {
                self.out.push_str(if matches!(item, Item::List(_)) {
                    " []\n"
                } else {
                    " {}\n"
                });
                return self.entries(entries, column, false);
            }
            Item::Scalar(scalar) | Item::Added(scalar) if fits_a_block(scalar.text()) => {
                block = scalar.text();
                self.out.push_str(match block.strip_suffix('\n') {
                    None => " |-",
                    Some(rest) if rest.ends_with('\n') => " |+",
                    Some(_) => " |",
                });
            }
            Item::Scalar(scalar) | Item::Added(scalar) => {
                self.out.push(' ');
                self.scalar(scalar);
            }
            Item::Bytes(bytes) => self.out.extend([
                " !!binary ",
                &Zeroizing::new(BASE64_STANDARD.encode(&**bytes)),
            ]),
            Item::Comment { .. } => {}
        }
        match comment {
            Some(text) => {
                self.out.push(' ');
                self.comment(text);
            }
            None => self.out.push('\n'),
        }
        for line in block.lines() {
            self.out.extend([
                &" ".repeat(if line.is_empty() { 0 } else { column }),
                line,
                "\n",
            ]);
        }
    }

    fn scalar(&mut self, scalar: &Scalar) {
        let formatted = match scalar.kind() {
            Kind::Null => Some("null".into()),
            Kind::Bool => scalar.as_bool().map(|flag| flag.to_string()),
            Kind::Int => scalar.as_int().map(|int| int.to_string()),
            Kind::Float => scalar.as_float().map(number::yaml_float),
            Kind::Time => number::time(scalar.text()),
            Kind::Str => None,
        };
        match formatted {
            Some(text) => self.out.push_str(&Zeroizing::new(text)),
            None => self.one_line(scalar.text()),
        }
    }

    fn one_line(&mut self, text: &str) {
        if Scalar::plain(text).kind() != Kind::Str
            || OLD_TYPES.is_match(text)
            || !text.chars().all(is_printable)
        {
            self.double_quoted(text);
        } else if SYNTAX.is_match(text) {
            self.out
                .extend(["'", &Zeroizing::new(text.replace('\'', "''")), "'"]);
        } else {
            self.out.push_str(text);
        }
    }

    fn double_quoted(&mut self, text: &str) {
        const NAMED: [(char, char); 14] = [
            ('\0', '0'),
            ('\u{7}', 'a'),
            ('\u{8}', 'b'),
            ('\t', 't'),
            ('\n', 'n'),
            ('\u{b}', 'v'),
            ('\u{c}', 'f'),
            ('\r', 'r'),
            ('\u{1b}', 'e'),
            ('"', '"'),
            ('\\', '\\'),
            ('\u{85}', 'N'),
            ('\u{2028}', 'L'),
            ('\u{2029}', 'P'),
        ];
        self.out.push('"');
        for character in text.chars() {
            match (
                NAMED.iter().find(|(named, _)| *named == character),
                character as u32,
            ) {
                (Some((_, letter)), _) => self.out.extend(['\\', *letter]),
                _ if is_printable(character) => self.out.push(character),
                (_, code @ ..0x100) => self.out.push_str(&format!("\\x{code:02X}")),
                (_, code @ ..0x10000) => self.out.push_str(&format!("\\u{code:04X}")),
                (_, code) => self.out.push_str(&format!("\\U{code:08X}")),
            }
        }
        self.out.push('"');
    }
}

fn is_printable(character: char) -> bool {
    matches!(character, ' '..='~' | '\u{a0}'..='\u{fffd}')
        && !matches!(character, '\u{2028}' | '\u{2029}' | '\u{feff}')
}

/// Leading and trailing blanks are left to quotes, where no reader can mistake them for
/// indentation.
fn fits_a_block(text: &str) -> bool {
    text.contains('\n')
        && text
            .chars()
            .all(|character| is_printable(character) || matches!(character, '\n' | '\t'))
        && !text.starts_with([' ', '\t', '\n'])
        && !text.ends_with(' ')
        && !text.contains(" \n")
}
