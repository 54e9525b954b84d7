//! Moving what the nodes have in common into the cluster's defaults.

use serde_json::Value;

use crate::onboard::discovered::{Keys, commonest};

/// A node that is added later must not inherit these.
const EACH_ITS_OWN: &str = "name mac ip gateway ip6 gateway6 wwn smbios1 cicustom";

/// Moves the commonest value of each key that all have into the defaults.
pub fn factor_out(all: &mut [Keys], may_share: &dyn Fn(&str) -> bool) -> Keys {
    let mut shared = Keys::new();
    let first = all.first().into_iter().flat_map(Keys::keys);
    let is_shareable =
        |key: &&String| may_share(key) && !EACH_ITS_OWN.split(' ').any(|it| it == *key);
    for key in Vec::from_iter(first.filter(is_shareable).cloned()) {
        let values = all.iter().map(|own| own.get(&key).cloned());
        let Some(values) = values.collect::<Option<Vec<_>>>() else {
            continue;
        };
        let Some((usual, rests)) = split(values) else {
            continue;
        };
        for (own, rest) in all.iter_mut().zip(rests) {
            match rest {
                Some(rest) => own.insert(key.clone(), rest),
                None => own.shift_remove(&key),
            };
        }
        shared.insert(key, usual);
    }
    shared
}

/// The default, and what each then has to say itself. Maps and tags add up with their defaults, and
/// so cannot take any of them back.
fn split(values: Vec<Value>) -> Option<(Value, Vec<Option<Value>>)> {
    let maps = values.iter().map(|value| value.as_object().cloned());
    if let Some(mut maps) = maps.collect::<Option<Vec<_>>>() {
        let usual = factor_out(&mut maps, &|_| true);
        let rest = |map: Keys| (!map.is_empty()).then(|| map.into());
        return Some((rest(usual)?, maps.into_iter().map(rest).collect()));
    }
    let usual = commonest(&values)?;
    let is_replaced = |value: &Value| !value.is_object() && !value.is_array();
    if !values.iter().all(|it| *it == usual) && !values.iter().all(is_replaced) {
        return None;
    }
    let rests = values
        .into_iter()
        .map(|it| Some(it).filter(|it| *it != usual));
    let rests = rests.collect();
    Some((usual, rests))
}
