//! Fields that are somebody else's to set. Leaving one out of an apply would delete it, so it is applied as it is live.

use serde_json::Value;

use super::objects::items;
use kedge_model::{Ignore, Manifest};

/// What charts write where a controller is to put a certificate. The second is a line break in base64.
const BLANKS: [&str; 2] = ["", "Cg=="];

pub fn as_live(declared: &Manifest, live: &Value, ignore: &[&Ignore]) -> Manifest {
    let mut body = Value::clone(&declared.body);
    ignore.iter().flat_map(|rule| &rule.fields).for_each(|path| keep_live(&mut body, live, &path.0));
    match &*declared.id.kind {
        "ClusterRole" if live["aggregationRule"].is_object() => keep_live(&mut body, live, &["rules".into()]),
        "Secret" => body.get_mut("data").into_iter().for_each(|data| fill_blanks(data, &live["data"], |_| true)),
        _ => fill_blanks(&mut body, live, |key| key == "caBundle"),
    }
    Manifest { body: body.into(), ..declared.clone() }
}

fn keep_live(wanted: &mut Value, live: &Value, path: &[String]) {
    if path.is_empty() {
        return *wanted = live.clone();
    }
    // A key that holds dots, such as `tls.crt`, may have been split at them.
    let below = |key: &str| {
        let length = (1..=path.len()).find(|length| path[0] == "*" || path[..*length].join(".") == key)?;
        Some(&path[length..])
    };
    match wanted {
        Value::Object(map) => map.retain(|key, child| {
            let Some(rest) = below(key) else { return true };
            live.get(key).inspect(|live| keep_live(child, live, rest)).is_some() || !rest.is_empty()
        }),
        Value::Array(children) => {
            for (position, (child, live)) in children.iter_mut().zip(items(live)).enumerate() {
                below(&position.to_string()).into_iter().for_each(|rest| keep_live(child, live, rest));
            }
        }
        _ => {}
    }
}

fn fill_blanks(wanted: &mut Value, live: &Value, is_filled_in: fn(&str) -> bool) {
    match wanted {
        Value::Object(map) => {
            for (key, child) in map {
                let is_blank = child.is_null() || BLANKS.iter().any(|blank| child == blank);
                match &live[key] {
                    filled if is_blank && is_filled_in(key) && filled.is_string() => *child = filled.clone(),
                    live => fill_blanks(child, live, is_filled_in),
                }
            }
        }
        Value::Array(children) => {
            children.iter_mut().zip(items(live)).for_each(|(child, live)| fill_blanks(child, live, is_filled_in));
        }
        _ => {}
    }
}
