//! The dependencies that Renovate finds, and then leaves alone.

use serde_json::Value;

use super::{MANAGER, list, patterns, texts};

/// The older matchers of names: each one's suffix, and the pattern that it stands for.
const OLDER_MATCHERS: [(&str, &str, &str); 3] = [
    ("Names", "", ""),
    ("Patterns", "/", "/"),
    ("Prefixes", "", "{/,}**"),
];

pub struct Dependency<'a> {
    pub path: &'a str,
    /// The one of kedge's that is for it.
    pub manager: &'a Value,
    pub version: &'a str,
}

impl Dependency<'_> {
    /// `config` has its presets resolved.
    pub fn is_ignored(&self, config: &Value) -> bool {
        texts(&config["ignoreDeps"]).any(|ignored| ignored == self.text("depNameTemplate"))
    }

    /// The last rule that matches and says so decides.
    pub fn is_disabled(&self, config: &Value) -> bool {
        let rules = list(&config["packageRules"]).filter(|rule| rule["enabled"].is_boolean());
        let last = rules.filter(|rule| self.is_matched_by(rule)).last();
        last.is_some_and(|rule| rule["enabled"] == false)
    }

    fn text(&self, key: &str) -> &str {
        self.manager[key].as_str().unwrap_or_default()
    }

    /// A rule that asks about more than is known before a lookup holds back only some updates.
    fn is_matched_by(&self, rule: &Value) -> bool {
        let name = self.text("depNameTemplate");
        let package = self.manager["packageNameTemplate"].as_str().unwrap_or(name);
        let mut keys = rule.as_object().into_iter().flatten();
        keys.all(|(key, value)| {
            let mut wanted = Vec::from_iter(texts(value).map(String::from));
            let subject = match &**key {
                "matchFileNames" | "matchFiles" | "matchPaths" => self.path,
                "matchDatasources" => self.text("datasourceTemplate"),
                "matchCurrentValue" => self.version,
                "matchCategories" => "custom",
                "matchManagers" if wanted.iter().any(|manager| manager == "regex") => "regex",
                "matchManagers" => MANAGER,
                _ if let Some(names) = name_patterns(rule, key, "Package") => {
                    wanted = names;
                    package
                }
                _ if let Some(names) = name_patterns(rule, key, "Dep") => {
                    wanted = names;
                    name
                }
                _ => return !is_matcher(key),
            };
            patterns::matches_list(&wanted, subject)
        })
    }
}

fn is_matcher(key: &str) -> bool {
    let oldest = "paths languages managers datasources depTypeList packageNames packagePatterns \
        sourceUrlPrefixes updateTypes baseBranchList";
    key.starts_with("match") || oldest.split_whitespace().any(|it| it == key)
}

/// If `key` is one of the matchers for that sort of name, the one list that all of them make.
fn name_patterns(rule: &Value, key: &str, sort: &str) -> Option<Vec<String>> {
    let mut patterns = Vec::new();
    let mut is_one = false;
    for (verb, sign) in [("match", ""), ("exclude", "!")] {
        for (suffix, before, after) in OLDER_MATCHERS {
            let matcher = format!("{verb}{sort}{suffix}");
            is_one |= matcher == key;
            patterns.extend(texts(&rule[&matcher]).map(|name| match name {
                "*" => format!("{sign}*"),
                name => format!("{sign}{before}{name}{after}"),
            }));
        }
    }
    is_one.then_some(patterns)
}
