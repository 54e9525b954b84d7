//! Which values of a file are encrypted. The file's metadata decides, never the look of a value.

use regex::Regex;

use super::tree::{Document, Entry, Item};
use kedge_base::problem::Problem;
use kedge_base::yaml::{Kind, Node};

const SETTINGS: [&str; 6] = [
    "unencrypted_suffix",
    "encrypted_suffix",
    "unencrypted_regex",
    "encrypted_regex",
    "unencrypted_comment_regex",
    "encrypted_comment_regex",
];

#[derive(Debug, Clone)]
pub struct Rule {
    pub setting: &'static str,
    pub text: String,
    pattern: Regex,
}

/// Where a value or comment is.
pub struct Place<'a> {
    keys: &'a [String],
    pub line: u32,
    pub encrypted: bool,
}

type Visit<'a> = dyn FnMut(&mut Item, &Place) -> Result<(), Problem> + 'a;

impl Place<'_> {
    /// What a value's encryption is bound to. List positions add nothing.
    pub fn binding(&self) -> String {
        self.keys.join(":") + ":"
    }

    pub fn name(&self) -> String {
        self.keys.join(".").escape_debug().to_string()
    }
}

impl Default for Rule {
    fn default() -> Self {
        Self::new(SETTINGS[0], "_unencrypted").expect("a constant pattern")
    }
}

impl Rule {
    /// From a file's metadata or a creation rule, which use the same names.
    pub fn from_settings(settings: &Node) -> Result<Self, Problem> {
        let given = |setting| {
            Some((
                setting,
                settings
                    .get(setting)?
                    .as_text()
                    .filter(|text| !text.is_empty())?,
            ))
        };
        match SETTINGS.into_iter().filter_map(given).collect::<Vec<_>>()[..] {
            [] => Ok(Self::default()),
            [(setting, text)] => Self::new(setting, text)
                .map_err(|error| error.at_line(settings.line_of(&[setting]))),
            [(first, _), (second, _), ..] => {
                let problem = Problem::new(format!("sets both `{first}` and `{second}`"))
                    .hint("keep one of them");
                Err(problem.at_line(settings.line_of(&[second])))
            }
        }
    }

    fn new(setting: &'static str, text: &str) -> Result<Self, Problem> {
        let source = if setting.ends_with("suffix") {
            regex::escape(text) + "$"
        } else {
            text.to_owned()
        };
        Ok(Self {
            setting,
            text: text.to_owned(),
            pattern: go_pattern(setting, &source)?,
        })
    }

    /// Visits every comment, and every value but null, in the order of the file.
    pub fn walk(&self, documents: &mut [Document], visit: &mut Visit) -> Result<(), Problem> {
        for document in documents {
            self.walk_entries(document, &mut Vec::new(), false, visit)?;
        }
        Ok(())
    }

    /// A match on a key, or on a comment before it, holds for everything under that key.
    fn walk_entries(
        &self,
        entries: &mut [Entry],
        keys: &mut Vec<String>,
        matched_above: bool,
        visit: &mut Visit,
    ) -> Result<(), Problem> {
        let by_comment = self.setting.contains("comment");
        let encrypts_matches = self.setting.starts_with("encrypted");
        let mut comment_matched = false;
        for Entry { key, line, item } in entries {
            let mut matched = matched_above || comment_matched;
            if let Item::Comment { text, .. } = item {
                comment_matched |= by_comment && self.pattern.is_match(text);
                // The comment that carries the match stays readable under either rule.
                matched |= comment_matched && !encrypts_matches;
            } else {
                comment_matched = false;
                matched |=
                    !by_comment && key.as_ref().is_some_and(|key| self.pattern.is_match(key));
            }
            let depth = keys.len();
            keys.extend(key.clone());
            match item {
                Item::List(entries) | Item::Map(entries) => {
                    self.walk_entries(entries, keys, matched, visit)?
                }
                Item::Scalar(scalar) | Item::Added(scalar) if scalar.kind() == Kind::Null => {}
                _ => visit(
                    item,
                    &Place {
                        keys,
                        line: *line,
                        encrypted: matched == encrypts_matches,
                    },
                )?,
            }
            keys.truncate(depth);
        }
        Ok(())
    }
}

/// Compiles one of Go's regular expressions, whose `\d`, `\w`, `\s` and `\b` know only ASCII.
pub fn go_pattern(setting: &str, source: &str) -> Result<Regex, Problem> {
    let mut translated = String::new();
    let mut rest = source;
    while let Some((before, escaped)) = rest.split_once('\\') {
        translated.push_str(before);
        let letter;
        (letter, rest) = escaped.split_at(escaped.chars().next().map_or(0, char::len_utf8));
        translated.push_str(&match letter {
            "d" => "[0-9]".into(),
            "D" => "[^0-9]".into(),
            "w" => "[0-9A-Za-z_]".into(),
            "W" => "[^0-9A-Za-z_]".into(),
            "s" => r"[\t\n\f\r ]".into(),
            "S" => r"[^\t\n\f\r ]".into(),
            "b" | "B" => format!(r"(?-u:\{letter})"),
            "<" | ">" => letter.into(),
            "Q" => {
                let literal;
                (literal, rest) = rest.split_once(r"\E").unwrap_or((rest, ""));
                regex::escape(literal)
            }
            _ => format!(r"\{letter}"),
        });
    }
    Regex::new(&(translated + rest))
        .map_err(|_| Problem::new(format!("`{setting}` is not a valid regular expression")))
}
