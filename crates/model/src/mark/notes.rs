//! How a mark is read from a description or comment, and written into one.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{MARK_FORMAT, Owner};

const PREFIX: &str = "kedge ";
const COMMENT: &str = "comment";

/// A description or comment: a mark, if it has one, beside whatever people wrote.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Notes(pub String);

impl Notes {
    /// A mark that is damaged, doubled or of a later format is no mark: its object is then left
    /// alone.
    pub fn mark<T: DeserializeOwned>(&self) -> Option<T> {
        let mut lines = self.0.lines().filter_map(mark_text);
        let json: serde_json::Value = serde_json::from_str(lines.next()?).ok()?;
        (lines.next().is_none() && json["format"] == MARK_FORMAT)
            .then(|| serde_json::from_value(json).ok())?
    }

    pub fn with_mark(&self, mark: &impl Serialize) -> Self {
        let mark = serde_json::to_string(mark).expect("a mark has a JSON form");
        match self.without_mark().0.as_str() {
            "" => Self(format!("{PREFIX}{mark}")),
            words => Self(format!("{words}\n\n{PREFIX}{mark}")),
        }
    }

    pub fn without_mark(&self) -> Self {
        Self(
            self.0
                .lines()
                .filter(|line| mark_text(line).is_none())
                .collect::<Vec<_>>()
                .join("\n")
                .trim_end()
                .into(),
        )
    }

    /// Also one that is damaged, or another's.
    pub fn has_any_mark(&self) -> bool {
        self.0.lines().any(|line| mark_text(line).is_some())
    }

    /// An HA entry's comment is one line, so a person's words go inside the mark.
    pub fn inside(&self, owner: &Owner) -> Self {
        let mut mark = serde_json::json!(owner);
        if !self.0.trim().is_empty() {
            mark[COMMENT] = self.0.trim().into();
        }
        Self::default().with_mark(&mark)
    }

    /// Undoes `inside`.
    pub fn words_inside(&self) -> Self {
        let words = self
            .mark::<serde_json::Value>()
            .and_then(|mark| Some(Self(mark[COMMENT].as_str()?.to_owned())));
        words.unwrap_or_else(|| self.without_mark())
    }
}

fn mark_text(line: &str) -> Option<&str> {
    line.trim()
        .strip_prefix(PREFIX)
        .filter(|json| json.starts_with('{'))
}
