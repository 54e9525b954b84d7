//! What a lease says. docs/stored-formats.md describes it.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::DEFAULT_DURATION;
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_model::RecordedPauses;

const FORMAT: u64 = 1;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    /// Rises with every write, because Proxmox's digest would not tell a text from its return.
    pub serial: u64,
    /// The daemon that alerts, and that writes unless it is paused.
    pub leader: Option<Tenure>,
    /// The leader, or a command such as `apply`.
    pub writer: Option<Tenure>,
    /// The last that was applied.
    pub commit: Option<String>,
    pub branch: Option<String>,
    /// The last that a person has taken out of history.
    pub undone: Option<String>,
    /// The clusters with a halt that only the leader's journal holds.
    pub halted: BTreeSet<String>,
    #[serde(flatten)]
    pub pauses: RecordedPauses,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenure {
    pub name: String,
    pub id: String,
    pub machine: Option<String>,
    /// The record's, when this was last renewed.
    pub serial: u64,
    /// How long this must stay unchanged before another process may take its place.
    pub seconds: u32,
    /// By its holder's clock. It can make a command give up sooner, and never lets one in.
    pub renewed: Time,
    pub commit: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    kedge: u64,
    #[serde(flatten)]
    record: T,
}

impl Tenure {
    pub fn duration(&self) -> Duration {
        Duration::from_secs(self.seconds.into())
    }
}

impl Record {
    /// A text that someone has edited counts as held, since its holder may still be at work.
    pub fn parse(text: &str) -> Result<Self, Problem> {
        let version = serde_json::from_str::<Versioned<serde::de::IgnoredAny>>(text);
        if version.is_ok_and(|version| version.kedge > FORMAT) {
            return Err(Problem::new("a newer kedge has written it").hint("upgrade this one"));
        }
        let parsed = serde_json::from_str::<Versioned<Self>>(text);
        Ok(parsed.map_or_else(|_| Self::damaged(), |parsed| parsed.record))
    }

    fn damaged() -> Self {
        let unknown = Tenure {
            name: "an unknown kedge".into(),
            id: String::new(),
            machine: None,
            serial: 0,
            seconds: DEFAULT_DURATION.as_secs() as u32,
            renewed: Time::UNIX_EPOCH,
            commit: None,
        };
        Self {
            leader: Some(unknown.clone()),
            writer: Some(unknown),
            ..Self::default()
        }
    }

    pub fn text(&self) -> String {
        ascii_json(&Versioned {
            kedge: FORMAT,
            record: self,
        })
    }
}

/// Proxmox's files hold bytes, and would give other characters back changed.
pub fn ascii_json(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("a lease has a JSON form");
    let escaped = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(escaped).collect()
}
