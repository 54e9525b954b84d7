//! The merge key, `<<`.

use super::{Flavor, Map, Node, Value};
use crate::problem::Problem;

pub(super) const KEY: &str = "<<";

/// A map's entries, taken in the order in which they were written.
#[derive(Default)]
pub(super) struct Entries {
    pub own: Map,
    merged: Map,
}

impl Entries {
    /// Takes the value of a `<<`. Of several maps in it, the earlier wins.
    pub fn merge(&mut self, Node { value, line }: Node, flavor: Flavor) -> Result<(), Problem> {
        let sources = match value {
            Value::List(items) => items,
            single => vec![single.into()].into(),
        };
        let mut all = Map::new();
        for source in sources {
            let Value::Map(source) = source.value else {
                return Err(Problem::new("`<<` needs a map").at_line(line));
            };
            for (key, node) in source {
                all.entry(key).or_insert(node);
            }
        }
        for (key, node) in all {
            match self.own.get_mut(&key) {
                Some(above) if flavor.is_kubernetes() => *above = node,
                _ => drop(self.merged.insert(key, node)),
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Map {
        for (key, node) in self.merged {
            self.own.entry(key).or_insert(node);
        }
        self.own
    }
}

/// Resolves a `<<` that was read as an ordinary key.
pub fn merged(map: Map, flavor: Flavor) -> Result<Map, Problem> {
    if !map.contains_key(KEY) {
        return Ok(map);
    }
    let mut entries = Entries::default();
    for (key, node) in map {
        if key == KEY {
            entries.merge(node, flavor)?;
        } else {
            entries.own.insert(key, node);
        }
    }
    Ok(entries.finish())
}
