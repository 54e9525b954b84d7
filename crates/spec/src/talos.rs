//! A cluster's Talos settings, and each node's config rendered from them.

use std::collections::BTreeMap;
use std::rc::Rc;

use secrecy::SecretString;

use super::files::{SECRETS_FILE, normalize};
use super::node::ClusterContext;
use super::node_list::Entry;
use super::{Diagnostics, Source, format, subnets};
use kedge_base::problem::{Problem, Problems};
use kedge_base::yaml::{self, Flavor, Node, Value};
use kedge_machineconfig::{
    Bundle, Config, Inputs, Origin, Patch, Rendered, Schematic, compatibility, former_reading,
};
use kedge_model::{Build, Minor, Role, SchematicChoice, Upstream, Version};

pub struct Talos<'a> {
    cluster: &'a str,
    source: &'a Source<'a>,
    /// The bundle could not be decrypted, and a placeholder stands in.
    pub is_sealed: bool,
    pub version: Version,
    pub contract: Minor,
    pub kubernetes: Version,
    pub bundle: Bundle,
    pub fingerprint: String,
    install_disk: String,
    schematic: Option<SchematicChoice>,
    by_role: BTreeMap<Role, Vec<Option<Rc<Patch>>>>,
    /// The values that the patches so far refer to.
    secrets: BTreeMap<String, SecretString>,
    /// Most nodes of a role get the very same config.
    rendered: Vec<(Recipe, Outcome)>,
}

/// With the name of a CA in the config that is not the bundle's.
type Outcome = Result<(Rendered, Option<&'static str>), Problems>;

/// All that a config follows from within one cluster: anonymous inputs, and the node's own patches.
type Recipe = (Inputs, Option<Node>);

impl<'a> Talos<'a> {
    pub fn read(
        cluster: &'a str,
        file: &format::Talos,
        source: &'a Source<'a>,
        diagnostics: &mut Diagnostics,
    ) -> Option<Self> {
        let version = diagnostics.take(source.version::<Version>(&["talos", "version"]));
        let contract = diagnostics.take(source.version::<Minor>(&["talos", "contract"]));
        let kubernetes = diagnostics.take(source.version::<Version>(&["kubernetes", "version"]));
        let path = file.secrets.clone().map_or_else(
            || {
                source
                    .files
                    .default_path(&format!("secrets/{cluster}.sops.yaml"))
            },
            Ok,
        );
        let path = diagnostics.take(path)?;
        let bundle = diagnostics.take(source.follow(&["talos", "secrets"], &path, |path| {
            bundle(cluster, path, source)
        }));
        let schematic = diagnostics.take(schematic(&["talos", "schematic"], source));
        let mut secrets = BTreeMap::new();
        let mut scoped = |scope| {
            patches(
                &["talos", "patches", scope],
                source,
                &mut secrets,
                diagnostics,
            )
        };
        let [all, control_plane, worker] = ["all", "controlplane", "worker"].map(&mut scoped);
        let version = version??;
        let contract = contract??;
        let kubernetes = kubernetes??;
        diagnostics.take(check_versions(&version, contract, &kubernetes, source))?;
        diagnostics
            .pins
            .extend(source.pin("talos", &version, Upstream::Talos));
        diagnostics
            .pins
            .extend(source.pin("kubernetes", &kubernetes, Upstream::Kubernetes));
        if version.minor() > compatibility::NEWEST_KNOWN {
            let message = format!(
                "Talos {} is newer than this kedge knows, so an upgrade to it waits for approval",
                version.minor()
            );
            diagnostics
                .warnings
                .insert(source.problem(&["talos", "version"], message));
        }
        let (bundle, fingerprint) = bundle?;
        let all = all?;
        let by_role = [
            (Role::ControlPlane, control_plane?),
            (Role::Worker, worker?),
        ];
        Some(Self {
            cluster,
            source,
            version,
            contract,
            kubernetes,
            bundle,
            fingerprint,
            is_sealed: source.files.is_sealed(&path),
            install_disk: file
                .install_disk
                .clone()
                .unwrap_or_else(|| "/dev/sda".into()),
            schematic: schematic?,
            by_role: by_role
                .map(|(role, own)| (role, [all.clone(), own].concat()))
                .into(),
            secrets,
            rendered: Vec::new(),
        })
    }

    pub fn render(
        &mut self,
        node: &Entry,
        build: Build,
        has_cloud_init: bool,
        context: &ClusterContext,
        diagnostics: &mut Diagnostics,
    ) -> Option<(Config, Option<SchematicChoice>)> {
        let source = self.source;
        let own = patches(&node.key("patches"), source, &mut self.secrets, diagnostics);
        let schematic = diagnostics
            .take(schematic(&node.key("schematic"), source))?
            .or_else(|| self.schematic.clone());
        let base = node.own.and_then(|own| own.config.as_ref());
        let base = base
            .map(|path| source.follow(&node.key("config"), path, |path| ready_made(path, source)));
        let own = own?;
        let base = diagnostics.take(base.transpose())?.flatten();
        let id = schematic.as_ref().map_or_else(
            || Schematic::default().id(),
            |schematic| schematic.id.clone(),
        );
        let inputs = Inputs {
            cluster_name: self.cluster.to_owned(),
            endpoint: context.network.endpoint.clone(),
            vip: context.network.vip.map(Into::into),
            contract: self.contract,
            talos: self.version.clone(),
            kubernetes: self.kubernetes.clone(),
            installer_image: context.site.factory.installer(build, &id, &self.version),
            install_disk: self.install_disk.clone(),
            role: node.role,
            node_name: node.name.clone(),
            node_address: node.ip.map(Into::into),
            is_metal: node.vmid.is_none(),
            is_nocloud: !build.is_metal,
            has_boot_address: has_cloud_init || schematic.as_ref().is_some_and(sets_an_address),
            workloads_on_control_planes: context.workloads_on_control_planes,
        };
        if let Some(problem) = base
            .as_ref()
            .and_then(|base| unused_installer(base, &inputs))
        {
            diagnostics
                .warnings
                .insert(source.place(&node.key("config"), problem));
        }
        let listed = self.by_role[&node.role].iter().chain(&own);
        let has_sealed_part = listed.clone().any(Option::is_none)
            || (base.is_none() && node.own.is_some_and(|own| own.config.is_some()));
        let patches: Vec<&Patch> = listed.flatten().map(|patch| &**patch).collect();
        let render = |inputs: &Inputs| {
            let mut rendered = kedge_machineconfig::render(
                inputs,
                &self.bundle,
                base.as_ref(),
                &patches,
                &self.secrets,
            )?;
            let mut last = context.site.last_config.borrow_mut();
            if let Some(last) = &*last {
                rendered.config = rendered.config.sharing_with(last);
            }
            *last = Some(rendered.config.clone());
            let foreign_authority = rendered.config.authority_foreign_to(&self.bundle);
            Ok((rendered, foreign_authority))
        };
        let own_patches = source.at(&node.key("patches"));
        let is_sharable = base.is_none() && own_patches.is_none_or(names_only_files);
        let rendered = match inputs.anonymous(&patches).filter(|_| is_sharable) {
            Some(inputs) => {
                let recipe = (inputs, own_patches.cloned());
                match self.rendered.iter().find(|(known, _)| *known == recipe) {
                    Some((_, rendered)) => rendered.clone(),
                    None => {
                        let rendered = render(&recipe.0);
                        self.rendered.push((recipe, rendered.clone()));
                        rendered
                    }
                }
            }
            None => render(&inputs),
        };
        let place = |problem| source.place(&node.key, problem);
        let (rendered, foreign_authority) = diagnostics.take(
            rendered.map_err(|problems| Problems(problems.0.into_iter().map(place).collect())),
        )?;
        diagnostics
            .warnings
            .extend(rendered.warnings.into_iter().map(place));
        if let Some(authority) = foreign_authority
            && !self.is_sealed
        {
            let problem = source.problem(
                &node.key,
                format!("the {authority} in its config is not the bundle's"),
            );
            diagnostics.add(problem.hint(
                "make the config from this cluster's bundle, or kedge would lock itself out",
            ));
        }
        // What cannot be read may move the subnets.
        if !has_sealed_part {
            subnets::check(node, &rendered.config, self.contract, context, diagnostics);
        }
        Some((rendered.config, schematic))
    }
}

/// What is wrong with a patch that is written in place is told with its own lines.
fn names_only_files(patches: &Node) -> bool {
    let entries = patches.as_list().unwrap_or(std::slice::from_ref(patches));
    entries
        .iter()
        .all(|entry| entry.as_text().is_some_and(|text| !text.contains('\n')))
}

/// With the kernel argument `ip=`.
fn sets_an_address(schematic: &SchematicChoice) -> bool {
    let mut words = schematic
        .text
        .iter()
        .flat_map(|text| text.split_whitespace());
    words.any(|word| word.trim_start_matches(['"', '\'']).starts_with("ip="))
}

fn check_versions(
    talos: &Version,
    contract: Minor,
    kubernetes: &Version,
    source: &Source,
) -> Result<(), Problem> {
    let oldest = compatibility::OLDEST_KNOWN;
    let newest = compatibility::NEWEST_KNOWN;
    let key = ["talos", "contract"];
    if !(oldest..=newest).contains(&contract) {
        return Err(source.problem(
            &key,
            format!("this kedge knows the contracts {oldest} to {newest}"),
        ));
    }
    if contract > talos.minor() {
        let problem = source.problem(
            &key,
            format!("Talos {talos} cannot read a config of contract {contract}"),
        );
        return Err(problem.hint("a contract is never newer than the version"));
    }
    match compatibility::kubernetes_range(talos.minor())
        .filter(|range| !range.contains(&kubernetes.minor()))
    {
        Some(range) => Err(source
            .problem(
                &["kubernetes", "version"],
                format!("Talos {talos} does not support Kubernetes {kubernetes}"),
            )
            .hint(format!("it supports {} to {}", range.start(), range.end()))),
        None => Ok(()),
    }
}

/// The bundle and its fingerprint. A sealed file stands for its own bundle.
fn bundle(cluster: &str, path: &str, source: &Source) -> Result<(Bundle, String), Problem> {
    if !source.files.has(path) {
        let hint = format!("for a new cluster, make it with `kedge secret talos {cluster}`");
        return Err(Problem::new(format!("there is no secrets bundle {path}")).hint(hint));
    }
    let document = source.files.secret_document(path)?;
    if source.files.is_sealed(path) {
        return Ok((Bundle::placeholder(), path.to_owned()));
    }
    let bundle = Bundle::parse(&document).map_err(|problem| problem.in_file(path))?;
    let fingerprint = bundle.fingerprint();
    Ok((bundle, fingerprint))
}

fn ready_made(path: &str, source: &Source) -> Result<Option<Config>, Problem> {
    let (documents, former) = talos_file(path, source)?;
    let config = |documents| Config::ready_made(documents, origin(path, source));
    Ok((!source.files.is_sealed(path)).then(|| config(documents).with_former(former.map(config))))
}

/// What Talos reads in a file, and what kedge 0.1.0 did if that differs.
fn talos_file(path: &str, source: &Source) -> Result<(Vec<Node>, Option<Vec<Node>>), Problem> {
    let documents = source.files.documents_as(path, Flavor::Talos)?;
    let text = source.files.plain_text(path);
    let former = text.and_then(|text| former_reading(text, &documents));
    Ok((documents.to_vec(), former))
}

/// Every whole config names an installer, so only one that holds something else than kedge's is
/// worth a warning.
fn unused_installer(base: &Config, inputs: &Inputs) -> Option<Problem> {
    let image = base.installer_image()?;
    let repository = image
        .rsplit_once(':')
        .map_or(&*image, |(repository, _)| repository);
    let schematic = repository.rsplit('/').next().unwrap_or_default();
    if repository == "ghcr.io/siderolabs/installer"
        || inputs.installer_image.contains(&format!("/{schematic}:"))
    {
        return None;
    }
    let problem = Problem::new("the installer image of this ready-made config is not used");
    Some(problem.hint("describe the image under `schematic`, and remove it from the config"))
}

fn origin(path: &str, source: &Source) -> Origin {
    if source.files.is_encrypted(path) {
        Origin::Encrypted
    } else {
        Origin::Plain
    }
}

/// In place of a problem that may quote an encrypted file. One that names a file of its own does
/// not.
fn unquoted(problem: Problem, origin: Origin, message: &str) -> Problem {
    if origin == Origin::Plain || problem.file.is_some() {
        problem
    } else {
        Problem::new(message)
    }
}

/// An id, a file or the schematic itself.
fn schematic(key: &[&str], source: &Source) -> Result<Option<SchematicChoice>, Problem> {
    let Some(node) = source.at(key) else {
        return Ok(None);
    };
    let parse = |node: &Node, path: &str| {
        let schematic = Schematic::parse(node).map_err(|problem| problem.in_file(path))?;
        Ok(Some(SchematicChoice {
            id: schematic.id(),
            text: Some(schematic.canonical()),
        }))
    };
    match node.as_text() {
        Some(id) if id.len() == 64 && hex::decode(id).is_ok() => Ok(Some(SchematicChoice {
            id: id.to_lowercase(),
            text: None,
        })),
        Some(path) => source.follow(key, path, |path| {
            if source.files.is_sealed(path) {
                Ok(None)
            } else {
                parse(&source.files.document(path)?, path)
            }
        }),
        None => parse(node, &source.path),
    }
}

/// Each is None if it is sealed.
fn patches(
    key: &[&str],
    source: &Source,
    secrets: &mut BTreeMap<String, SecretString>,
    diagnostics: &mut Diagnostics,
) -> Option<Vec<Option<Rc<Patch>>>> {
    let entries = match source.at(key).filter(|_| !source.files.skips_patches) {
        None => &[][..],
        Some(Node {
            value: Value::List(entries),
            ..
        }) => entries,
        Some(single) => std::slice::from_ref(single),
    };
    let mut read = |entry: &Node| {
        let here = |problem: Problem| match problem.file {
            Some(_) => problem,
            None => problem.in_file(&source.path).at_line(entry.line),
        };
        let Some(patch) =
            patch(entry, source).map_err(|all| Problems(all.0.into_iter().map(here).collect()))?
        else {
            return Ok(None);
        };
        let mut sealed = false;
        for name in patch.secret_references() {
            let secret = source
                .files
                .secret(&source.files.default_path(SECRETS_FILE)?, &name);
            let missing = "a `${kedge:secret:…}` of this encrypted patch names no single value of the secrets file";
            match secret.map_err(|problem| here(unquoted(problem, patch.origin(), missing)))? {
                Some(value) => {
                    secrets.insert(name, value);
                }
                None => sealed = true,
            }
        }
        Ok::<_, Problems>((!sealed).then(|| Rc::new(patch)))
    };
    let patches: Vec<_> = entries
        .iter()
        .map(|entry| diagnostics.take(read(entry)))
        .collect();
    patches.into_iter().collect()
}

/// A path, a patch written in place, or a block of text holding one. None if its file is sealed.
fn patch(entry: &Node, source: &Source) -> Result<Option<Patch>, Problems> {
    let unquoted = |problem, message| unquoted(problem, origin(&source.path, source), message);
    let (path, documents, former) = match entry.as_text() {
        None => (source.path.clone(), vec![entry.clone()], None),
        Some(text) if text.contains('\n') => {
            let parse = || {
                yaml::documents_with(text, Flavor::Talos)
                    .map_err(|problem| unquoted(problem, "this patch is not valid YAML"))
            };
            let mut documents = source
                .files
                .within_limit(parse)
                .map_err(|it| Problem { line: None, ..it })?;
            let former = former_reading(text, &documents);
            for document in &mut documents {
                document.each_line(&|line| line + entry.line.saturating_sub(1));
            }
            (source.path.clone(), documents, former)
        }
        Some(path) => {
            // What is taken for a path may be a patch of one line.
            let no_file =
                |problem| unquoted(problem, "this entry is not the path of a file in the site");
            let path = normalize(path.trim_start_matches('@')).map_err(no_file)?;
            let (documents, former) = talos_file(&path, source).map_err(no_file)?;
            source.files.note_filled(&path, &[]);
            if source.files.is_sealed(&path) {
                return Ok(None);
            }
            (path, documents, former)
        }
    };
    let patch = Patch::from_origin(&path, documents, origin(&path, source))?;
    Ok(Some(patch.with_former(former)))
}
