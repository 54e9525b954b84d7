//! Changing texts in a file that a reader of YAML 1.1 gets. Anchors, tags and whatever might not be
//! text stay as they are written, so that reader makes the same of them.

use std::fmt::Write;

use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, StrInput};
use zeroize::Zeroizing;

use super::{Flavor, yaml11_boolean};
use crate::problem::Problem;

const BOOLEANS: [&str; 6] = ["true", "True", "TRUE", "false", "False", "FALSE"];

/// Where a text stands.
pub struct Place<'a> {
    /// The top-level key that it is under.
    pub entry: &'a str,
    /// 1 for that key's own value.
    pub depth: usize,
    pub is_key: bool,
}

type Change<'a> = &'a mut dyn FnMut(&Place, &str) -> Result<Option<Zeroizing<String>>, Problem>;

/// Each top-level key of a map, and that entry as a line of YAML that no comment or choice of quotes
/// changes. The text must have been read as one map before.
pub fn rewritten(text: &str, change: Change) -> Result<Vec<(String, Zeroizing<String>)>, Problem> {
    let mut writer = Writer {
        parser: Parser::new_from_str_with_options(text, Flavor::Usual.options()),
        change,
        entry: String::new(),
        out: Zeroizing::default(),
    };
    while !matches!(writer.next()?.0, Event::MappingStart { .. }) {}
    let mut entries = Vec::new();
    while let Some((key, line)) = writer.next_node()? {
        writer.entry = match &key {
            Event::Scalar { value, .. } => value.to_string(),
            _ => String::new(),
        };
        writer.pair((key, line), 1)?;
        writer.out.push('\n');
        entries.push((writer.entry.clone(), std::mem::take(&mut writer.out)));
    }
    Ok(entries)
}

struct Writer<'a, 'b> {
    parser: Parser<'a, StrInput<'a>>,
    change: Change<'b>,
    entry: String,
    out: Zeroizing<String>,
}

impl<'a> Writer<'a, '_> {
    fn next(&mut self) -> Result<(Event<'a>, u32), Problem> {
        let next = self.parser.next().and_then(Result::ok);
        let (event, span) = next.ok_or_else(|| Problem::new("is not a YAML map"))?;
        Ok((event, span.start.line() as u32))
    }

    /// None at the end of a list or a map.
    fn next_node(&mut self) -> Result<Option<(Event<'a>, u32)>, Problem> {
        Ok(Some(self.next()?).filter(|(event, _)| event.is_node()))
    }

    fn pair(&mut self, key: (Event<'a>, u32), depth: usize) -> Result<(), Problem> {
        self.node(key, depth, true)?;
        self.out.push_str(" : ");
        let value = self.next()?;
        self.node(value, depth, false)
    }

    fn node(
        &mut self,
        (event, line): (Event<'a>, u32),
        depth: usize,
        is_key: bool,
    ) -> Result<(), Problem> {
        if let Event::Alias { anchor_id, .. } = event {
            let _ = write!(self.out, "*a{anchor_id}");
            return Ok(());
        }
        if let Some(id) = event.anchor_id().filter(|id| *id > 0) {
            let _ = write!(self.out, "&a{id} ");
        }
        if let Some(tag) = event.tag() {
            let _ = write!(self.out, "{} ", tag.original());
        }
        let Event::Scalar { value, style, .. } = &event else {
            let is_map = matches!(event, Event::MappingStart { .. });
            self.out.push(if is_map { '{' } else { '[' });
            while let Some(item) = self.next_node()? {
                if is_map {
                    self.pair(item, depth + 1)?;
                } else {
                    self.node(item, depth + 1, false)?;
                }
                self.out.push_str(", ");
            }
            self.out.push(if is_map { '}' } else { ']' });
            return Ok(());
        };
        let place = Place {
            entry: &self.entry,
            depth,
            is_key,
        };
        let is_plain = matches!(style, ScalarStyle::Plain { .. });
        match (self.change)(&place, value).map_err(|problem| problem.at_line(line))? {
            Some(changed) => quote(&changed, &mut self.out),
            None if is_plain && value.is_empty() && event.tag().is_none() => self.out.push('~'),
            None if is_plain && event.tag().is_none() && BOOLEANS.contains(&&**value) => {
                self.out.push_str(&value.to_lowercase())
            }
            None if is_plain && may_be_no_text(value) => self.out.push_str(value),
            None => quote(value, &mut self.out),
        }
        Ok(())
    }
}

fn may_be_no_text(plain: &str) -> bool {
    let is_number_or_time = plain
        .starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first))
        && (plain.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"_.:+- ".contains(&byte));
    is_number_or_time
        || yaml11_boolean(plain).is_some()
        || ["~", "null", "Null", "NULL", "<<"].contains(&plain)
}

fn quote(text: &str, out: &mut String) {
    out.push('"');
    for letter in text.chars() {
        let _ = match letter {
            '"' | '\\' => write!(out, "\\{letter}"),
            '\n' => write!(out, "\\n"),
            ' '..='~' => write!(out, "{letter}"),
            _ => write!(out, "\\U{:08X}", u32::from(letter)),
        };
    }
    out.push('"');
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_case_of_a_boolean_changes_nothing() {
        let lines = rewritten("a: [True, FALSE]", &mut |_, _| Ok(None)).unwrap();
        assert_eq!(*lines[0].1, "\"a\" : [true, false, ]\n");
    }

    #[test]
    fn what_is_no_text_stays_so_and_text_stays_text() {
        for plain in "true false yes off null ~ 0600 0x1F -1.5e+3 .inf 1:30 2026-01-01".split(' ') {
            let text = format!("a: [{plain}, '{plain}']");
            let lines = rewritten(&text, &mut |_, _| Ok(None)).unwrap();
            assert_eq!(*lines[0].1, format!("\"a\" : [{plain}, \"{plain}\", ]\n"));
        }
    }
}
