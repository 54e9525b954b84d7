//! The entries of `policy.checks`.

use std::time::Duration;

use super::Source;
use super::format::{self, Identifier, Shorthand};
use kedge_base::problem::Problem;
use kedge_base::yaml;
use kedge_model::{Check, Test};

const KEY: [&str; 2] = ["policy", "checks"];
const TIMEOUT: Duration = Duration::from_secs(1800);

/// Longhorn knows the health only of a volume that is attached. A site may have no such volume, and
/// no database, but Rook is nothing without its cluster.
const NAMED: [(&str, &str); 3] = [
    (
        "longhorn",
        "{apiVersion: longhorn.io/v1beta2, kind: Volume, where: {status.state: attached}, \
        field: status.robustness, equals: healthy, optional: true}",
    ),
    (
        "rook",
        "{apiVersion: ceph.rook.io/v1, kind: CephCluster, field: status.ceph.health, equals: HEALTH_OK}",
    ),
    (
        "cloudnative-pg",
        "{apiVersion: postgresql.cnpg.io/v1, kind: Cluster, field: status.phase, \
        equals: Cluster in healthy state, optional: true}",
    ),
];

pub fn read(
    entry: &Shorthand<Identifier, format::Check>,
    source: &Source,
) -> Result<Check, Problem> {
    let name = match entry {
        Shorthand::Full(entry) => return check(entry, source),
        Shorthand::Short(name) => &name.0,
    };
    let Some((_, text)) = NAMED.iter().find(|(known, _)| known == name) else {
        let names = NAMED.map(|(name, _)| name);
        let problem = source.problem(&KEY, format!("there is no check `{name}`"));
        let hint = format!("use one of {}, or write your own", names.join(", "));
        return Err(problem.hint(hint).suggest(name, names));
    };
    let document = yaml::single_document(yaml::documents(text)?)?;
    check(&yaml::typed(&document)?, source)
}

fn check(entry: &format::Check, source: &Source) -> Result<Check, Problem> {
    let refuse = |what| source.problem(&KEY, format!("the check of {} {what}", entry.kind));
    let path = |path: &String| path.trim_start_matches('.').to_owned();
    let test = match (&entry.condition, &entry.field, &entry.equals) {
        (Some(condition), None, None) => Test::Condition(condition.clone()),
        (None, Some(field), Some(equals)) => Test::Field {
            path: path(field),
            equals: equals.clone(),
        },
        _ => return Err(refuse("needs either `condition`, or `field` and `equals`")),
    };
    if entry.name.is_some() && !entry.labels.is_empty() {
        return Err(refuse("takes `name` or `labels`, not both"));
    }
    let filter = entry.r#where.iter();
    let labels = entry
        .labels
        .iter()
        .map(|(key, value)| format!("{key}={value}"));
    Ok(Check {
        api_version: entry.api_version.clone(),
        kind: entry.kind.clone(),
        namespace: entry.namespace.clone(),
        name: entry.name.clone(),
        filter: filter
            .map(|(field, value)| (path(field), value.clone()))
            .collect(),
        labels: Some(Vec::from_iter(labels).join(",")).filter(|labels| !labels.is_empty()),
        is_optional: entry.optional,
        test,
        timeout: entry.timeout.map_or(TIMEOUT, |timeout| timeout.0),
    })
}
