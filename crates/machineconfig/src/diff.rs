//! Compares two configs by meaning, field by field.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Config;
use super::document::{HEADER, Id, LEGACY};
use super::effect::{Effect, effect, is_disruptive};
use super::redact::Redactor;
use kedge_base::yaml::{Node, Value};
use kedge_base::{Minor, REDACTED};

/// Values are redacted, on one line, and `None` where that side has none.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Difference {
    /// Such as `machine.network.interfaces[0].mtu` or `LinkConfig/eth0.mtu`. A key or a name in it
    /// may be redacted.
    pub path: String,
    pub live: Option<String>,
    pub wanted: Option<String>,
    pub effect: Effect,
    /// It reboots the node, restarts the kubelet or a control-plane pod, or could cut the node off.
    pub is_disruptive: bool,
}

impl Config {
    /// What applying this config would change on a node that runs Talos `running` with `live`.
    pub fn diff(&self, live: &Config, running: Minor) -> Vec<Difference> {
        let redactions = [self.redactions(), live.redactions()];
        let are_live = [live.is_live(), self.is_live()];
        let mut walk = Walk {
            redactor: Redactor(&redactions),
            are_live,
            running,
            found: Vec::new(),
        };
        if self == live {
            return walk.found;
        }
        let mut pairs: BTreeMap<Id, [Option<&Node>; 2]> = BTreeMap::new();
        for (side, config) in [live, self].into_iter().enumerate() {
            for document in config.normalized() {
                pairs.entry(Id::of(document)).or_default()[side] = Some(document);
            }
        }
        for (id, [live, wanted]) in pairs
            .into_iter()
            .filter(|(_, [live, wanted])| live != wanted)
        {
            walk.documents(&id, live, wanted);
        }
        walk.found
    }
}

/// A value, and its redacted copy.
#[derive(Clone, Copy)]
struct Side<'a> {
    real: &'a Node,
    shown: &'a Node,
}

impl<'a> Side<'a> {
    /// The key as it may be shown, and its value.
    fn entry(self, key: &str) -> Option<(&'a str, Self)> {
        let (index, _, real) = self.real.as_map()?.get_full(key)?;
        let (label, shown) = self.shown.as_map()?.get_index(index)?;
        Some((label, Self { real, shown }))
    }

    fn get(self, key: &str) -> Option<Self> {
        self.entry(key).map(|(_, value)| value)
    }

    fn item(self, index: usize) -> Option<Self> {
        Some(Self {
            real: self.real.as_list()?.get(index)?,
            shown: self.shown.as_list()?.get(index)?,
        })
    }

    fn text(self) -> String {
        match self.shown.as_text() {
            Some(text) if !text.is_empty() && !text.contains(char::is_control) => text.to_owned(),
            _ => self.shown.expose_json().to_string(),
        }
    }
}

#[derive(Clone)]
struct Position {
    /// For people.
    path: String,
    /// For `effect`.
    place: String,
    /// Whether the live config lacks the whole document or list item that this is part of.
    is_new: bool,
}

struct Walk<'a> {
    redactor: Redactor<'a>,
    /// Whether the old and the new config were read from a node.
    are_live: [bool; 2],
    running: Minor,
    found: Vec<Difference>,
}

impl Walk<'_> {
    fn documents(&mut self, id: &Id, live: Option<&Node>, wanted: Option<&Node>) {
        let shown = |document, is_live, counterpart| {
            if is_live {
                self.redactor.live_document(document, counterpart)
            } else {
                self.redactor.document(document)
            }
        };
        let shown_wanted = wanted.map(|document| shown(document, self.are_live[1], None));
        let shown_live =
            live.map(|document| shown(document, self.are_live[0], shown_wanted.as_ref()));
        let side = |real, shown| Option::zip(real, shown).map(|(real, shown)| Side { real, shown });
        let live = side(live, shown_live.as_ref());
        let wanted = side(wanted, shown_wanted.as_ref());
        let place = if id.kind() == LEGACY {
            String::new()
        } else {
            id.kind().to_owned()
        };
        let name = wanted.or(live).and_then(|side| side.get("name"));
        let path = name.map_or(place.clone(), |name| format!("{place}/{}", name.text()));
        let at = Position {
            path,
            place,
            is_new: live.is_none(),
        };
        let before = self.found.len();
        for key in keys(live, wanted) {
            if (live.is_some() && wanted.is_some()) || !(HEADER.contains(&key) || key == "name") {
                self.field(&at, key, live, wanted);
            }
        }
        if self.found.len() == before {
            let present = |side: Option<Side>| side.map(|_| "{}".to_owned());
            self.report(at, present(live), present(wanted));
        }
    }

    fn field(&mut self, at: &Position, key: &str, live: Option<Side>, wanted: Option<Side>) {
        let join = |parent: &str, key: &str| {
            if parent.is_empty() {
                key.to_owned()
            } else {
                format!("{parent}.{key}")
            }
        };
        let label = wanted
            .into_iter()
            .chain(live)
            .find_map(|side| side.entry(key));
        let label = label
            .map_or(REDACTED, |(label, _)| label)
            .escape_debug()
            .to_string();
        let at = Position {
            path: join(&at.path, &label),
            place: join(&at.place, key),
            ..*at
        };
        self.values(
            at,
            live.and_then(|side| side.get(key)),
            wanted.and_then(|side| side.get(key)),
        );
    }

    fn values(&mut self, at: Position, live: Option<Side>, wanted: Option<Side>) {
        if live.map(|side| side.real) == wanted.map(|side| side.real) {
            return;
        }
        let mut present = live.iter().chain(&wanted).map(|side| &side.real.value);
        let keys = keys(live, wanted);
        if !keys.is_empty() && present.clone().all(|value| matches!(value, Value::Map(_))) {
            for key in keys {
                self.field(&at, key, live, wanted);
            }
            return;
        }
        let items = || {
            live.iter()
                .chain(&wanted)
                .filter_map(|side| side.real.as_list())
        };
        if present.all(|value| matches!(value, Value::List(_)))
            && items().flatten().any(|item| item.as_map().is_some())
        {
            for index in 0..items().map(<[Node]>::len).max().unwrap_or(0) {
                let [live, wanted] =
                    [live, wanted].map(|side| side.and_then(|side| side.item(index)));
                let at = Position {
                    path: format!("{}[{index}]", at.path),
                    place: at.place.clone(),
                    is_new: live.is_none(),
                };
                self.values(at, live, wanted);
            }
            return;
        }
        self.report(at, live.map(Side::text), wanted.map(Side::text));
    }

    fn report(&mut self, at: Position, live: Option<String>, wanted: Option<String>) {
        let effect = effect(&at.place, at.is_new, self.running);
        self.found.push(Difference {
            path: at.path,
            live,
            wanted,
            effect,
            is_disruptive: is_disruptive(&at.place, effect),
        });
    }
}

fn keys<'a>(live: Option<Side<'a>>, wanted: Option<Side<'a>>) -> indexmap::IndexSet<&'a str> {
    wanted
        .into_iter()
        .chain(live)
        .filter_map(|side| side.real.as_map())
        .flat_map(|map| map.keys())
        .map(String::as_str)
        .collect()
}
