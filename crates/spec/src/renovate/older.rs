//! The older keys that Renovate still reads, as long as their successors are absent.

use serde_json::{Value, json};

use super::{entries, list, texts};
use kedge_base::problem::Problem;

const MANAGERS: &str = "regexManagers";

/// Renovate's own migration, for the keys that decide which versions it sees.
pub fn migrated(config: &Value) -> Value {
    let files = Vec::from_iter(texts(&config["packageFiles"]));
    let node_modules = config["ignoreNodeModules"].as_bool();
    let successors = [
        ("customManagers", config[MANAGERS].clone()),
        ("includePaths", json!((!files.is_empty()).then_some(files))),
        (
            "ignorePaths",
            json!(node_modules.map(|ignores| Vec::from_iter(ignores.then_some("node_modules/")))),
        ),
    ];
    let mut config = config.clone();
    for (key, value) in successors {
        if config[key].is_null() && !value.is_null() {
            config[key] = value;
        }
    }
    if let Some(is_enabled) = config["regex"].as_bool() {
        config["regex"] = json!({"enabled": is_enabled});
    }
    config
}

/// kedge's `customManagers` would switch the user's `regexManagers` off, so these move in with
/// them. Beside `customManagers` of the user's own they are off already, and stay so.
pub fn move_managers(config: &mut Value) {
    if !config[MANAGERS].is_array() || has_own_custom_managers(config) {
        return;
    }
    let older = config
        .as_object_mut()
        .and_then(|it| it.shift_remove(MANAGERS));
    let typed = |manager: &Value| {
        let mut typed = json!({"customType": "regex"});
        json_patch::merge(&mut typed, manager);
        typed
    };
    config["customManagers"] = older.iter().flat_map(list).map(typed).collect();
}

pub fn unused_managers(config: &Value) -> Option<Problem> {
    let has_older = config[MANAGERS].as_array().is_some_and(|it| !it.is_empty());
    if !has_older || config["customManagers"].is_null() {
        return None;
    }
    let hint = if has_own_custom_managers(config) {
        "move its entries there, or remove it"
    } else {
        "run `kedge renovate`"
    };
    Some(
        Problem::new("Renovate ignores `regexManagers`, since there is `customManagers`")
            .hint(hint),
    )
}

fn has_own_custom_managers(config: &Value) -> bool {
    let mut managers = config["customManagers"].as_array().into_iter().flatten();
    managers.any(|manager| !entries::is_own(manager))
}
