//! An error that may quote a secret, told again as its kind and its place.

use std::sync::LazyLock;

use regex::Regex;

/// Words of helm or Kubernetes in lower case, and what is said in their place. The first that
/// occurs counts.
const KINDS: &[(&str, &str)] = &[
    (
        "execution error at",
        "the chart's `fail` or `required` stops it",
    ),
    ("yaml parse error", "a template gives invalid YAML"),
    ("parse error", "a template cannot be parsed"),
    (
        "nil pointer evaluating",
        "a template reads a value that is not set",
    ),
    (
        "wrong type for value",
        "a template gets a value of the wrong type",
    ),
    ("error calling", "a function of a template fails"),
    ("executing \"", "a template fails"),
    (
        "specifications of the schema",
        "the values do not meet the chart's schema",
    ),
    (
        "chart requires kubeversion",
        "the chart needs another version of Kubernetes",
    ),
    (
        "missing in charts/",
        "a dependency is missing from the chart's charts/ folder",
    ),
    ("drops the version", "a CRD drops a version that is stored"),
    ("cannot be imported", "an object is someone else's"),
    (
        "no matches for kind",
        "the cluster does not serve an object's kind",
    ),
    (
        "the cluster serves no",
        "the cluster does not serve an object's kind",
    ),
    (
        "denied the request",
        "an admission webhook denies an object",
    ),
    (
        "failed calling webhook",
        "an admission webhook does not answer",
    ),
    ("immutable", "a field cannot be changed"),
    ("cannot change", "a field cannot be changed"),
    ("required value", "a required field is missing"),
    ("is invalid", "an object is invalid"),
    ("not declared in schema", "an object has an unknown field"),
    ("unknown field", "an object has an unknown field"),
    ("typed patch", "a field has the wrong type"),
    ("cannot unmarshal", "a field has the wrong type"),
    ("hooks failed", "a hook failed"),
    ("failed pre-install", "a hook failed"),
    ("failed post-install", "a hook failed"),
    ("another operation", "another helm operation is in progress"),
    (
        "holds no release",
        "helm's record of the release is damaged",
    ),
    (
        "the release's manifest",
        "the release's manifest is not valid YAML",
    ),
    (
        "changes faster than",
        "it changes faster than it can be read",
    ),
    ("cluster unreachable", "Kubernetes cannot be reached"),
    ("unauthorized", "unauthorized"),
    ("forbidden", "forbidden"),
    ("x509", "a certificate is not trusted"),
    ("no such host", "a host name is unknown"),
    ("connection refused", "a connection is refused"),
    ("already exists", "an object exists already"),
    ("not found", "something is not found"),
    ("timed out", "it timed out"),
    ("timeout", "it timed out"),
    ("deadline exceeded", "it timed out"),
    ("helm was stopped", "it timed out"),
];

/// Only at the very start, where helm names the template before any value can be quoted.
static TEMPLATE: LazyLock<Regex> = LazyLock::new(|| {
    let lead = r"^(?:[A-Z]+ FAILED: )?(?:template: |execution error at \(|parse error at \(|YAML parse error on )?";
    Regex::new(&format!(r"{lead}([\w./-]+/templates/[\w./-]+(?::\d+)?)"))
        .expect("a constant pattern")
});

/// An object, a field of one, an expression of a template, and a value's path. A quoted value can
/// look like any.
static PLACES: LazyLock<[Regex; 4]> = LazyLock::new(|| {
    [
        r#"([A-Z]\w+)(?:\.[\w.]+)? "([^"]+)" (?:is invalid|in namespace)"#,
        r"([\w.\[\]]+): (?:(?:Invalid|Required|Unsupported|Duplicate) value|Forbidden|Too long|field not declared)",
        r" at <([\w.]+)>",
        r"at '(/[^']+)'",
    ]
    .map(|pattern| Regex::new(pattern).expect("a constant pattern"))
});

pub fn summary(error: &str, is_public: impl Fn(&str) -> bool) -> String {
    let lower = error.to_lowercase();
    let kind = KINDS
        .iter()
        .find(|(words, _)| lower.contains(words))
        .map_or("an error", |(_, kind)| kind);
    let mut places = Vec::from_iter(TEMPLATE.captures(error).map(|found| found[1].to_owned()));
    for found in PLACES.iter().filter_map(|pattern| pattern.captures(error)) {
        let parts: Vec<_> = found
            .iter()
            .skip(1)
            .flatten()
            .map(|part| part.as_str())
            .collect();
        places.extend(Some(parts.join("/")).filter(|place| is_public(place)));
    }
    let at = if places.is_empty() {
        String::new()
    } else {
        format!(", at {}", places.join(", "))
    };
    format!("{kind}{at} (the text is withheld, since it may quote a secret)")
}
