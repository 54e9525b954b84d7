//! A tree of files, validated, giving `Desired`. Every problem is reported at once, with its file,
//! line and fix.

mod checks;
mod cluster;
mod component;
mod files;
mod format;
mod guest;
mod health_checks;
mod input_files;
mod node;
mod node_list;
mod plain;
mod policy;
pub mod renovate;
mod rules;
mod sdn;
mod site;
mod snapshots;
mod source;
mod stages;
mod stray_secrets;
mod subnets;
mod talos;

use std::collections::{BTreeMap, BTreeSet};

use files::Files;
pub use files::{SECRETS_FILE, check_authority};
pub use format::shapes::Scalar;
pub use format::{HumanDuration, Identifier, Label, Size};
pub use site::{PUBLIC_FACTORY, TOKEN_FORM, bare_token, endpoint};
use source::Source;

use kedge_base::problem::{Problem, Problems};
use kedge_model::{Desired, Pin, Tree};
use kedge_sops::Keys;

pub const SITE_FILE: &str = "kedge.yaml";

pub fn load(tree: &Tree, keys: &Keys) -> Result<Desired, Problems> {
    read(&Files::new(tree, Some(keys)))
}

/// The site as if it had no Talos patches, so this must never be applied.
pub fn load_unpatched(tree: &Tree, keys: &Keys) -> Result<Desired, Problems> {
    let mut files = Files::new(tree, Some(keys));
    files.skips_patches = true;
    read(&files)
}

/// What an offline check covered.
#[derive(Default)]
pub struct Validated {
    /// Placeholders stand for what was skipped, so this must never be applied. None if the site's own file was.
    pub outline: Option<Desired>,
    /// Encrypted files whose values went unchecked for want of a key.
    pub skipped: Vec<String>,
}

pub fn validate(tree: &Tree, keys: &Keys) -> Result<Validated, Problems> {
    // A key that no file is encrypted to, such as the user's SSH key, is as good as none.
    let recipients = keys.recipients();
    let is_encrypted_to_us = |(path, bytes): (&String, &[u8])| {
        kedge_sops::is_encrypted(path, bytes)
            && recipients
                .iter()
                .any(|recipient| String::from_utf8_lossy(bytes).contains(recipient))
    };
    let mut readable = tree
        .files
        .iter()
        .filter_map(|(path, bytes)| Some((path, &bytes.as_ref().ok()?[..])));
    let files = Files::new(
        tree,
        if readable.any(is_encrypted_to_us) {
            Some(keys)
        } else {
            None
        },
    );
    let outline = if files.is_sealed(&site_file(&files)?) {
        None
    } else {
        Some(read(&files)?)
    };
    Ok(Validated {
        outline,
        skipped: files.into_skipped(),
    })
}

/// Each kind of file by the name of its schema.
pub fn schemas() -> [(&'static str, serde_json::Value); 3] {
    [
        ("site", schema_of::<format::Site>()),
        ("cluster", schema_of::<format::Cluster>()),
        ("component", schema_of::<component::format::Component>()),
    ]
}

/// In the draft that editors know best.
pub fn schema_of<T: schemars::JsonSchema>() -> serde_json::Value {
    schemars::generate::SchemaSettings::draft07()
        .into_generator()
        .into_root_schema_for::<T>()
        .to_value()
}

pub fn is_site(tree: &Tree) -> bool {
    Files::new(tree, None).yaml_file("kedge") != Ok(None)
}

fn site_file(files: &Files) -> Result<String, Problem> {
    files.yaml_file("kedge")?.ok_or_else(|| {
        Problem::new(format!("there is no {SITE_FILE} here"))
            .hint("name the site's directory with -C, or with `source.path` in the daemon's config")
    })
}

fn read(files: &Files) -> Result<Desired, Problems> {
    let mut diagnostics = Diagnostics::default();
    let mut unique_ids = checks::UniqueIds::default();
    let site = site::read(
        &Source::open(files, &site_file(files)?)?,
        &mut unique_ids,
        &mut diagnostics,
    );
    let mut clusters = BTreeMap::new();
    let mut paths = BTreeMap::new();
    for (name, path) in files.cluster_files() {
        if let Some(other) = paths.get(&name) {
            diagnostics.add(
                Problem::new(format!("{other} declares the cluster `{name}` too")).in_file(&path),
            );
        } else if !files.is_sealed(&path)
            && let Some(source) = diagnostics.take(Source::open(files, &path))
        {
            if let Some(cluster) = cluster::read(
                &name,
                &source,
                site.as_ref(),
                &mut unique_ids,
                &mut diagnostics,
            ) {
                clusters.insert(name.clone(), cluster);
            }
            paths.insert(name, path);
        }
    }
    stages::refuse_cycles(&clusters, &paths, files, &mut diagnostics);
    let used = files.used.take();
    // A faulty file may not have been read as far as its variables.
    if diagnostics.problems.is_empty() {
        diagnostics
            .problems
            .extend(stray_secrets::find(files, &used));
    }
    diagnostics.warnings.extend(files.unencrypted_secrets());
    let mut pins = Vec::from_iter(std::mem::take(&mut diagnostics.pins));
    renovate::stages::assign(&mut pins, &clusters);
    let warnings = diagnostics.finish()?;
    let site = site.expect("a site that cannot be read leaves a problem");
    Ok(Desired {
        site: site.name,
        proxmox: site.proxmox,
        clusters,
        pins,
        files: used,
        warnings,
    })
}

/// The problems, warnings and versions so far. The same one, met again for another node, counts once.
#[derive(Default)]
struct Diagnostics {
    problems: BTreeSet<Problem>,
    warnings: BTreeSet<Problem>,
    pins: BTreeSet<Pin>,
}

impl Diagnostics {
    fn add(&mut self, problem: Problem) {
        self.problems.insert(problem);
    }

    fn take<T>(&mut self, result: Result<T, impl Into<Problems>>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(problems) => {
                self.problems.extend(problems.into().0);
                None
            }
        }
    }

    /// What is left of a file without its faulty keys, and whether it had none.
    fn take_rest<T: serde::de::DeserializeOwned>(&mut self, source: &Source) -> Option<(T, bool)> {
        let (rest, problems) = kedge_base::yaml::typed_rest(&source.root);
        let is_whole = problems.is_empty();
        self.problems.extend(
            problems
                .into_iter()
                .map(|problem| problem.in_file(&source.path)),
        );
        rest.map(|rest| (rest, is_whole))
    }

    /// What is wrong with several whole files alike, as with a wrong key, is said once.
    fn finish(self) -> Result<Vec<Problem>, Problems> {
        let mut problems = Vec::from_iter(self.problems);
        let mut merged = Vec::new();
        while !problems.is_empty() {
            let mut first = problems.remove(0);
            let is_alike = |other: &mut Problem| {
                first.line.or(other.line).is_none() && other.message == first.message
            };
            let others: Vec<_> = problems
                .extract_if(.., is_alike)
                .filter_map(|other| other.file)
                .collect();
            if !others.is_empty() {
                first.message += &format!("; likewise {}", others.join(", "));
            }
            merged.push(first);
        }
        if merged.is_empty() {
            Ok(Vec::from_iter(self.warnings))
        } else {
            Err(Problems(merged))
        }
    }
}
