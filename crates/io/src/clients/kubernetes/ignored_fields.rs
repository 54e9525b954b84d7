//! Fields that another manager sets. Leaving one out of an apply would delete it, so it is applied
//! as it is live.

use serde_json::Value;

use super::objects::items;
use kedge_model::{FieldPath, Ignore, Manifest};

/// What charts write where a controller is to put a certificate. The second is a line break in
/// base64.
const BLANKS: [&str; 2] = ["", "Cg=="];

pub fn as_live(declared: &Manifest, live: &Value, ignore: &[&Ignore]) -> Manifest {
    let mut body = Value::clone(&declared.body);
    for path in ignore.iter().flat_map(|rule| &rule.fields) {
        keep_live(&mut body, live, &path.0);
    }
    match &*declared.id.kind {
        "ClusterRole" if live["aggregationRule"].is_object() => {
            keep_live(&mut body, live, &["rules".into()])
        }
        "Secret" => {
            if let Some(data) = body.get_mut("data") {
                fill_blanks(data, &live["data"], |_| true);
            }
        }
        _ => fill_blanks(&mut body, live, |key| key == "caBundle"),
    }
    Manifest {
        body: body.into(),
        ..declared.clone()
    }
}

fn keep_live(wanted: &mut Value, live: &Value, path: &[String]) {
    if path.is_empty() {
        *wanted = live.clone();
        return;
    }
    let below = |key: &str| FieldPath::below(path, key);
    match wanted {
        Value::Object(map) => map.retain(|key, child| {
            let Some(rest) = below(key) else { return true };
            let Some(live) = live.get(key) else {
                return !rest.is_empty();
            };
            keep_live(child, live, rest);
            true
        }),
        Value::Array(children) => {
            for (position, (child, live)) in children.iter_mut().zip(items(live)).enumerate() {
                if let Some(rest) = below(&position.to_string()) {
                    keep_live(child, live, rest);
                }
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
                    filled if is_blank && is_filled_in(key) && filled.is_string() => {
                        *child = filled.clone()
                    }
                    live => fill_blanks(child, live, is_filled_in),
                }
            }
        }
        Value::Array(children) => {
            for (child, live) in children.iter_mut().zip(items(live)) {
                fill_blanks(child, live, is_filled_in);
            }
        }
        _ => {}
    }
}
