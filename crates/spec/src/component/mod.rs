//! The folders `k8s/NAME/` that a cluster lists.

mod chart;
pub(super) mod format;
mod objects;
mod order;
mod values;
mod variables;

use std::time::Duration;

use super::format::Label;
use super::{Diagnostics, Source};
use kedge_base::problem::Problem;
use kedge_machineconfig::Bundle;
use kedge_model::{Component, CrdPolicy, FieldPath, Ignore, Release};

const TIMEOUT: Duration = Duration::from_secs(600);
/// Helm's limit.
const LONGEST_NAME: usize = 53;
const MAX_COMPONENTS: usize = 500;

/// One component's folder, as one cluster sees it.
struct Folder<'a> {
    path: String,
    cluster: &'a str,
    bundle: &'a Bundle,
    source: Source<'a>,
}

/// In the order of installation.
pub fn read_all(
    cluster: &str,
    names: &[String],
    listing: &Source,
    bundle: &Bundle,
    diagnostics: &mut Diagnostics,
) -> Option<Vec<Component>> {
    if names.len() > MAX_COMPONENTS {
        diagnostics.add(listing.problem(
            &["components"],
            format!("a cluster has at most {MAX_COMPONENTS} components"),
        ));
        return None;
    }
    let mut components = Vec::new();
    for (position, name) in names.iter().enumerate() {
        let Some(Some(path)) = diagnostics.take(locate(name, &names[..position], listing)) else {
            continue;
        };
        let Some(source) = diagnostics.take(Source::open(listing.files, &path)) else {
            continue;
        };
        let folder = Folder {
            path: format!("k8s/{name}"),
            cluster,
            bundle,
            source,
        };
        if let Some(component) = folder.read(name, diagnostics) {
            components.push((component, folder.source));
        }
    }
    objects::check_duplicates(&components, diagnostics);
    order::sorted(cluster, names, components, diagnostics)
}

/// None if the component's file is sealed.
fn locate(name: &str, earlier: &[String], listing: &Source) -> Result<Option<String>, Problem> {
    let refuse = |message| listing.problem(&["components"], message);
    if Label::try_from(name.to_owned()).is_err() || name.len() > LONGEST_NAME {
        return Err(refuse(format!(
            "`{name}` is not up to {LONGEST_NAME} lower-case letters, digits and inner hyphens"
        )));
    }
    if earlier.iter().any(|other| other == name) {
        return Err(refuse(format!("`{name}` is listed twice")));
    }
    let path = listing.files.yaml_file(&format!("k8s/{name}/component"))?;
    let missing = || {
        refuse(format!("there is no k8s/{name}/component.yaml"))
            .suggest(name, listing.files.components())
    };
    Ok(Some(path.ok_or_else(missing)?).filter(|path| !listing.files.is_sealed(path)))
}

impl Folder<'_> {
    fn read(&self, name: &str, diagnostics: &mut Diagnostics) -> Option<Component> {
        let (file, _) = diagnostics
            .take_rest::<format::Component>(&self.source)
            .filter(|(_, is_whole)| *is_whole)?;
        let namespace = file
            .namespace
            .as_ref()
            .map_or(name, |namespace| &namespace.0);
        let mut has_secrets = self.source.files.is_encrypted(&self.source.path);
        self.check_file_names(file.chart.is_some(), diagnostics);
        let chart = chart::read(self, &file, diagnostics);
        let values = values::read(self, diagnostics)
            .and_then(|values| diagnostics.take(variables::fill_values(self, values)));
        let objects = objects::read(self, &file, namespace, &mut has_secrets, diagnostics);
        let ignore = diagnostics.take(
            file.ignore
                .iter()
                .map(|rule| ignore(rule, &self.source))
                .collect::<Result<_, _>>(),
        );
        let chart = chart?;
        if let Some((chart, _)) = &chart {
            diagnostics.take(variables::check_chart(chart, &self.source))?;
        }
        let (values, hidden) = values?;
        let objects::Objects {
            early,
            late,
            needs_namespace,
        } = objects?;
        has_secrets |= !hidden.is_empty();
        let release = chart.map(|(chart, version)| {
            let number = version.to_string();
            let mut sorted = values.clone();
            sorted.sort_all_objects();
            let content = chart.content().unwrap_or_default();
            let inputs = self.bundle.salted_digest([
                &chart.name,
                number.trim_start_matches('v'),
                content,
                &sorted.to_string(),
            ]);
            Release {
                chart,
                version,
                values: values.into(),
                hidden,
                inputs,
            }
        });
        let timeout = file.timeout.map_or(TIMEOUT, |duration| duration.0);
        let bodies = early
            .iter()
            .chain(&late)
            .map(|manifest| manifest.body.to_string());
        let inputs = release.iter().map(|release| release.inputs.clone());
        let parts: Vec<_> = bodies
            .chain(inputs)
            .chain([timeout.as_secs().to_string()])
            .chain((file.crds != CrdPolicy::default()).then(|| file.crds.to_string()))
            .collect();
        Some(Component {
            name: name.to_owned(),
            namespace: namespace.to_owned(),
            target: self.bundle.salted_digest(parts.iter().map(String::as_str)),
            needs_namespace,
            crds: file.crds,
            release,
            early,
            late,
            after: file.after.clone(),
            manage: file.manage,
            timeout,
            ignore: ignore?,
            has_secrets,
        })
    }

    /// A file that looks as if it counted, and does not, would be a nasty surprise.
    fn check_file_names(&self, has_chart: bool, diagnostics: &mut Diagnostics) {
        let files = self.source.files;
        let clusters: Vec<_> = files.cluster_files().map(|(name, _)| name).collect();
        for (name, path) in files
            .within(&self.path)
            .filter(|(name, _)| !name.contains('/'))
        {
            let stem = name
                .trim_end_matches(".yaml")
                .trim_end_matches(".yml")
                .trim_end_matches(".sops");
            let (kind, cluster) = stem
                .split_once('-')
                .map_or((stem, None), |(kind, cluster)| (kind, Some(cluster)));
            let is_well_named = match kind {
                "version" => name == stem,
                "values" => name.ends_with(".yaml") || name.ends_with(".yml"),
                _ => false,
            };
            let unread =
                |why: String| Problem::new(format!("is not read, because {why}")).in_file(path);
            if !["version", "values"]
                .iter()
                .any(|word| name.to_lowercase().starts_with(word))
            {
                continue;
            }
            if !has_chart {
                diagnostics
                    .warnings
                    .insert(unread("the component has no `chart`".into()));
            } else if !is_well_named {
                let hint = "use version[-CLUSTER] or values[-CLUSTER][.sops].yaml";
                diagnostics
                    .warnings
                    .insert(unread("of its name".into()).hint(hint));
            } else if let Some(cluster) = cluster
                && !clusters.iter().any(|name| name == cluster)
            {
                let problem = unread(format!("there is no cluster `{cluster}`"));
                diagnostics
                    .warnings
                    .insert(problem.suggest(cluster, clusters.iter().map(|name| &**name)));
            }
        }
    }
}

fn ignore(rule: &format::Ignore, source: &Source) -> Result<Ignore, Problem> {
    let fields: Option<Vec<_>> = rule
        .fields
        .iter()
        .map(|text| field_path(text.trim()))
        .collect();
    let fields = fields.ok_or_else(|| {
        source.problem(
            &["ignore"],
            "expected fields such as spec.replicas, or JSON pointers such as /spec/replicas",
        )
    })?;
    if rule.kind.is_none() && rule.name.is_none() && fields.is_empty() {
        return Err(source.problem(&["ignore"], "a rule needs a `kind`, a `name` or `fields`"));
    }
    Ok(Ignore {
        kind: rule.kind.clone(),
        name: rule.name.clone(),
        fields,
    })
}

fn field_path(text: &str) -> Option<FieldPath> {
    let mut keys: Vec<_> = match text.strip_prefix('/') {
        Some(pointer) => pointer
            .split('/')
            .map(|key| key.replace("~1", "/").replace("~0", "~"))
            .collect(),
        None => text
            .trim_start_matches('.')
            .replace('[', ".")
            .replace([']', '"', '\'', '\\'], "")
            .split('.')
            .map(String::from)
            .collect(),
    };
    if keys[0] == "stringData" {
        keys[0] = "data".into();
    }
    keys.iter()
        .all(|key| !key.is_empty())
        .then_some(FieldPath(keys))
}
