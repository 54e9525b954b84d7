//! Label and field selectors.

use serde_json::Value;

use crate::talos::config::items;

pub struct Selector(Vec<Requirement>);

struct Requirement {
    /// A JSON pointer.
    field: String,
    /// Nothing asks only that the field exists.
    values: Option<Vec<String>>,
    negated: bool,
}

fn label(key: &str) -> String {
    format!("/metadata/labels/{}", key.replace('/', "~1"))
}

impl Selector {
    /// From a request's `labelSelector` and `fieldSelector`.
    pub fn parse(labels: &str, fields: &str, kind: &str) -> Result<Self, String> {
        let mut requirements = Vec::new();
        let mut in_set = false;
        let terms = labels.split(|letter| {
            in_set = letter == '(' || in_set && letter != ')';
            letter == ',' && !in_set
        });
        for term in terms.map(str::trim).filter(|term| !term.is_empty()) {
            let (key, values, negated) =
                parse_term(term).ok_or_else(|| format!("unable to parse requirement: {term}"))?;
            requirements.push(Requirement {
                field: label(key),
                values,
                negated,
            });
        }
        for term in fields.split(',').filter(|term| !term.is_empty()) {
            let (key, value, negated) =
                comparison(term).ok_or_else(|| format!("invalid selector: {term}"))?;
            let supported = matches!(
                (kind, key),
                (_, "metadata.name" | "metadata.namespace")
                    | ("Pod", "spec.nodeName" | "status.phase")
                    | ("Secret", "type")
            );
            if !supported {
                return Err(format!("field label not supported: {key}"));
            }
            let field = format!("/{}", key.replace('.', "/"));
            requirements.push(match value {
                "" => Requirement {
                    field,
                    values: None,
                    negated: !negated,
                },
                _ => Requirement {
                    field,
                    values: Some(vec![value.to_owned()]),
                    negated,
                },
            });
        }
        Ok(Self(requirements))
    }

    /// From an object's `spec.selector`.
    pub fn of(selector: &Value) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let labels = selector["matchLabels"].as_object().into_iter().flatten();
        let labels = labels.map(|(key, value)| Requirement {
            field: label(key),
            values: Some(vec![text(value)]),
            negated: false,
        });
        let expressions = items(&selector["matchExpressions"]).map(|expression| {
            let operator = &expression["operator"];
            Requirement {
                field: label(&text(&expression["key"])),
                values: (operator == "In" || operator == "NotIn")
                    .then(|| items(&expression["values"]).map(text).collect()),
                negated: operator == "NotIn" || operator == "DoesNotExist",
            }
        });
        Self(labels.chain(expressions).collect())
    }

    pub fn matches(&self, object: &Value) -> bool {
        self.0.iter().all(
            |Requirement {
                 field,
                 values,
                 negated,
             }| {
                let found = object.pointer(field);
                *negated
                    != found.is_some_and(|found| {
                        values
                            .as_ref()
                            .is_none_or(|all| all.iter().any(|value| found == value))
                    })
            },
        )
    }
}

fn comparison(term: &str) -> Option<(&str, &str, bool)> {
    let (key, value) = term.split_once('=')?;
    Some((
        key.trim_end_matches('!').trim(),
        value.trim_start_matches('=').trim(),
        key.ends_with('!'),
    ))
}

fn parse_term(term: &str) -> Option<(&str, Option<Vec<String>>, bool)> {
    if let Some((head, set)) = term.split_once('(') {
        let (key, operator) = head.trim().split_once(' ')?;
        let negated = ["in", "notin"]
            .iter()
            .position(|known| *known == operator.trim())?
            == 1;
        let values = set
            .strip_suffix(')')?
            .split(',')
            .map(|value| value.trim().to_owned());
        return Some((key, Some(values.collect()), negated));
    }
    match comparison(term) {
        Some((key, value, negated)) => Some((key, Some(vec![value.to_owned()]), negated)),
        None => (!term.contains(' '))
            .then(|| (term.trim_start_matches('!'), None, term.starts_with('!'))),
    }
}
