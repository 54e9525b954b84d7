//! Compares the simulator's tables of parameters with the schema, by probing every route it serves.

use std::collections::BTreeSet;

use kedge_sim::{Pve, Settings};
use serde_json::{Map, Value};

use super::Schema;
use crate::sim_proxmox::rig::Rig;

/// With this among its parameters a request never reaches its handler, and lists what else is wrong.
const STRANGER: (&str, &str) = ("stranger", "1");
const ANY: &str =
    "0 1 -1 2 1.5 1e3 word 0x0123456789abcdef 1-2;3 socket now q35 32G +32G http://a 1234:abcd";

/// Values on both sides of each of a rule's edges. A format that the schema only names has none.
fn probes(rule: &Value) -> Vec<String> {
    if !rule["format"].is_null() || rule["type"] == "array" || rule.get("alias").is_some() {
        return Vec::new();
    }
    let mut probes: Vec<_> = ANY.split(' ').map(String::from).collect();
    let words = rule["enum"].as_array().into_iter().flatten();
    probes.extend(words.map(|word| word.as_str().unwrap().to_owned()));
    for edge in ["minimum", "maximum"] {
        let edge = rule[edge].to_string().trim_matches('"').parse::<i64>();
        probes.extend(
            edge.into_iter()
                .flat_map(|edge| edge - 1..=edge + 1)
                .map(|number| number.to_string()),
        );
    }
    if let Some(longest) = rule["maxLength"].as_u64() {
        probes.extend([longest, longest + 1].map(|length| "a".repeat(length as usize)));
    }
    probes
}

struct Route<'a> {
    rig: &'a Rig,
    method: &'a str,
    path: String,
}

impl Route<'_> {
    fn refusal(&self, form: &[(&str, &str)]) -> String {
        let form = [form, &[STRANGER]].concat();
        self.rig
            .sim
            .as_root(self.method, &self.path, &form)
            .unwrap_err()
    }

    /// `name` is a parameter, or a field of one after a dot.
    fn complains_of(&self, name: &str, form: &[(&str, &str)]) -> bool {
        let refusal = self.refusal(form);
        refusal.contains(&format!(" {name}: ")) || refusal.contains(&format!("\n{name}: "))
    }
}

fn fields<'a>(schema: &'a Schema, rule: &Value) -> Option<&'a Map<String, Value>> {
    schema
        .document
        .pointer(&rule["format"]["$ref"].as_str()?[1..])?
        .as_object()
}

/// Where the simulator and the schema disagree about one parameter, which `newest` describes too.
fn disagreements(
    route: &Route,
    schema: &Schema,
    newest: &Schema,
    name: &str,
    rule: &Value,
    newest_rule: &Value,
) -> Vec<String> {
    let key = name.replace("[n]", "0");
    let mut found = Vec::new();
    let is_unknown = route
        .refusal(&[(&key, "1")])
        .contains(&format!(" {key}: property is not defined"));
    if is_unknown != rule.is_null() {
        return vec![format!("whether there is {key}")];
    }
    if rule.is_null() {
        return found;
    }
    if route.complains_of(&key, &[]) == (rule["optional"] == 1) {
        found.push(format!("whether {key} is required"));
    }
    if let Some(other) = rule["requires"].as_str()
        && !route.complains_of(other, &[(&key, "1")])
    {
        found.push(format!("whether {key} needs {other}"));
    }
    for value in probes(rule) {
        if route.complains_of(&key, &[(&key, &value)]) != schema.check_value(rule, &value).is_err()
        {
            found.push(format!("{key}={value:.40}"));
        }
    }
    let Some(own) = fields(schema, rule) else {
        return found;
    };
    for (field, newer) in own
        .iter()
        .chain(fields(newest, newest_rule).into_iter().flatten())
    {
        let rule = own.get(field);
        for value in probes(rule.unwrap_or(newer)) {
            let is_wrong = rule.is_none_or(|rule| schema.check_value(rule, &value).is_err());
            let text = format!("{field}={value}");
            if route.complains_of(&format!("{key}.{field}"), &[(&key, &text)]) != is_wrong {
                found.push(format!("{key}={text:.60}"));
            }
        }
    }
    found
}

#[tokio::test(start_paused = true)]
#[ignore = "interop"]
async fn the_simulator_and_the_schema_agree_on_every_parameter_of_every_route() {
    let newest = Schema::of(Pve::V9);
    for pve in [Pve::V8, Pve::V9] {
        let schema = Schema::of(pve);
        let rig = Rig::with(Settings {
            pve,
            ..Settings::default()
        });
        let mut found = Vec::new();
        let mut served = 0;
        for (template, methods) in newest.document["paths"].as_object().unwrap() {
            let fill = |part: &str| match part {
                "{node}" => "pve1".to_owned(),
                "{vmid}" => "101".to_owned(),
                other => other.replace(['{', '}'], ""),
            };
            for (method, described) in methods.as_object().unwrap() {
                let path = Vec::from_iter(template.split('/').map(fill)).join("/");
                let route = Route {
                    rig: &rig,
                    method,
                    path,
                };
                if route.refusal(&[]).starts_with("501") {
                    continue;
                }
                served += 1;
                let own = &schema.document["paths"][template][method];
                assert!(own.is_object(), "{pve:?} has no {method} {template}");
                let names = [own, described]
                    .into_iter()
                    .filter_map(|it| it["parameters"].as_object());
                let names: BTreeSet<_> = names.flat_map(Map::keys).collect();
                for name in names
                    .into_iter()
                    .filter(|name| !template.contains(&format!("{{{name}}}")))
                {
                    let differences = disagreements(
                        &route,
                        &schema,
                        &newest,
                        name,
                        &own["parameters"][name],
                        &described["parameters"][name],
                    );
                    found.extend(
                        differences
                            .into_iter()
                            .map(|what| format!("{method} {template}: {what}")),
                    );
                }
            }
        }
        assert!(found.is_empty(), "{pve:?}:\n{}", found.join("\n"));
        assert!(served > 85, "only {served} routes were compared");
    }
}
