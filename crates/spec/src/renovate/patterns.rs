//! Renovate's patterns: minimatch's globs, and regular expressions between slashes.

use std::sync::LazyLock;

use globset::GlobBuilder;
use regex::{Regex, RegexBuilder};

/// `{a,b}`, or `@(a|b)` and its kin.
static CHOICE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\{([^{}]*,[^{}]*)\}|([@+?*!])\(([^()]*)\)").expect("a constant pattern")
});

/// As in `ignorePaths` and `includePaths`.
pub fn matches_glob(pattern: &str, text: &str) -> bool {
    glob(pattern, text, false)
}

/// As in `managerFilePatterns`.
pub fn matches(pattern: &str, text: &str) -> bool {
    let negated = pattern.strip_prefix('!');
    let between_slashes = negated.unwrap_or(pattern).strip_prefix('/');
    match between_slashes.and_then(|rest| rest.rsplit_once('/')) {
        Some((expression, flags @ ("" | "i"))) => RegexBuilder::new(expression)
            .case_insensitive(flags == "i")
            .build()
            .is_ok_and(|expression| expression.is_match(text) == negated.is_none()),
        _ => pattern == "*" || glob(pattern, text, true),
    }
}

/// As in a rule's `match…`: any of the plain patterns, and all of those with a `!`.
pub fn matches_list(patterns: &[String], text: &str) -> bool {
    let (negated, plain): (Vec<_>, Vec<_>) = patterns.iter().partition(|it| it.starts_with('!'));
    !patterns.is_empty()
        && (plain.is_empty() || plain.iter().any(|pattern| matches(pattern, text)))
        && negated.iter().all(|pattern| matches(pattern, text))
}

fn glob(pattern: &str, text: &str, ignores_case: bool) -> bool {
    match pattern.strip_prefix('!') {
        Some(negated) => !glob(negated, text, ignores_case),
        None => expanded(pattern, text, ignores_case),
    }
}

/// Tries each choice in turn. `+(…)` and `*(…)` are taken to repeat at most once.
fn expanded(pattern: &str, text: &str, ignores_case: bool) -> bool {
    let Some(choice) = CHOICE.captures(pattern) else {
        let glob = GlobBuilder::new(pattern)
            .literal_separator(true)
            .case_insensitive(ignores_case)
            .build();
        return glob.is_ok_and(|glob| glob.compile_matcher().is_match(text));
    };
    let with = |part: &str| expanded(&pattern.replacen(&choice[0], part, 1), text, ignores_case);
    match choice.get(2).map(|operator| operator.as_str()) {
        None => choice[1].split(',').any(with),
        Some("!") => with("*") && !choice[3].split('|').any(with),
        Some("?" | "*") => with("") || choice[3].split('|').any(with),
        Some(_) => choice[3].split('|').any(with),
    }
}
