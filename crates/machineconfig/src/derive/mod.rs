//! Patching in reverse: from finished configs to the smallest patches that render them.

mod edit;
mod readable;
mod search;
pub mod secret_text;

use std::collections::BTreeMap;

use edit::Edit;
pub use edit::Patches;
pub use readable::make_readable;

use super::releases::{self, NEWEST_KNOWN, OLDEST_KNOWN};
use super::{Bundle, Config, Inputs, KubeComponent, Patch, render};
use kedge_base::problem::Problems;
use kedge_base::{Minor, Role};

/// A node, and the config that it is to have. The contract in `inputs` is only a start.
pub struct TargetConfig {
    pub inputs: Inputs,
    pub config: Config,
}

pub struct Derived {
    pub contract: Minor,
    /// In the order in which they apply.
    pub patches: BTreeMap<Scope, Patches>,
    /// In the order of the target configs.
    pub nodes: Vec<DerivedNode>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    All,
    Role(Role),
    /// By their places among the target configs.
    Several(Vec<usize>),
    One(usize),
}

pub struct DerivedNode {
    /// Its whole config, if no patch gives it.
    pub ready_made: Option<Config>,
    /// Where kedge insists on a value that the target config lacks.
    pub additions: Vec<String>,
}

/// One node's edits from a generated config to its own.
struct Derivation<'a> {
    inputs: Inputs,
    bundle: &'a Bundle,
    target: Config,
    edits: Vec<Edit>,
}

pub fn derive(target_configs: &[TargetConfig], bundle: &Bundle) -> Result<Derived, Problems> {
    let contract = nearest_contract(target_configs, bundle)?;
    let derivations = target_configs
        .iter()
        .map(|target_config| Derivation::find(target_config, contract, bundle));
    let derivations = derivations.collect::<Result<Vec<_>, _>>()?;
    let renders = |edits: &BTreeMap<Scope, Vec<Edit>>, node: usize| {
        let own = edits
            .iter()
            .filter(|(scope, _)| scope.holds(node, derivations[node].inputs.role));
        derivations[node].is_rendered_by(&Vec::from_iter(own.map(|(_, edits)| &edits[..])))
    };
    let mut edits = shared(&derivations);
    let mut unpatched = Vec::new();
    // A ready-made config would get the shared patches too, so beside one nothing is shared.
    if !(0..derivations.len()).all(|node| renders(&edits, node)) {
        edits = derivations
            .iter()
            .enumerate()
            .map(|(node, derivation)| (Scope::One(node), derivation.edits.clone()))
            .collect();
        unpatched.extend((0..derivations.len()).filter(|node| !renders(&edits, *node)));
        for node in &unpatched {
            edits.remove(&Scope::One(*node));
        }
    }
    let mut nodes = Vec::new();
    for (node, (derivation, target_config)) in derivations.iter().zip(target_configs).enumerate() {
        let live = as_versioned(&target_config.config, &derivation.inputs)
            .with_installer_image(&derivation.inputs.installer_image);
        let differences = derivation
            .target
            .diff(&live, derivation.inputs.talos.minor());
        nodes.push(DerivedNode {
            ready_made: unpatched.contains(&node).then(|| derivation.target.clone()),
            additions: differences
                .into_iter()
                .map(|difference| difference.path)
                .collect(),
        });
    }
    let images = derivations
        .iter()
        .flat_map(Derivation::versioned_images)
        .collect();
    for edit in edits.values_mut().flatten() {
        edit.unpin(&images);
    }
    Ok(Derived {
        contract,
        patches: edits
            .into_iter()
            .map(|(scope, edits)| (scope, Patches::of(&edits)))
            .collect(),
        nodes,
    })
}

impl Scope {
    pub fn holds(&self, node: usize, role: Role) -> bool {
        match self {
            Self::All => true,
            Self::Role(own) => *own == role,
            Self::Several(nodes) => nodes.contains(&node),
            Self::One(own) => *own == node,
        }
    }

    fn of(nodes: Vec<usize>, derivations: &[Derivation]) -> Self {
        let role = derivations[nodes[0]].inputs.role;
        let peers = (0..derivations.len()).filter(|node| derivations[*node].inputs.role == role);
        match nodes[..] {
            [one] => Self::One(one),
            // Also if that is every node: what suits each control plane may not suit the first
            // worker.
            _ if peers.eq(nodes.iter().copied()) => Self::Role(role),
            _ if nodes.len() == derivations.len() => Self::All,
            _ => Self::Several(nodes),
        }
    }
}

/// The newest of those that need the fewest edits, judged by one node of each role.
fn nearest_contract(target_configs: &[TargetConfig], bundle: &Bundle) -> Result<Minor, Problems> {
    let samples = BTreeMap::from_iter(
        target_configs
            .iter()
            .map(|target_config| (target_config.inputs.role, target_config)),
    );
    let newest = target_configs
        .iter()
        .map(|target_config| target_config.inputs.contract)
        .fold(NEWEST_KNOWN, Minor::min);
    let mut costs = Vec::new();
    for contract in releases::known()
        .rev()
        .filter(|contract| *contract <= newest.max(OLDEST_KNOWN))
    {
        let derivations = samples
            .values()
            .map(|target_config| Derivation::find(target_config, contract, bundle));
        let derivations = derivations.collect::<Result<Vec<_>, _>>()?;
        let failures = derivations
            .iter()
            .filter(|derivation| !derivation.is_rendered_by(&[&derivation.edits]))
            .count();
        costs.push((
            (
                failures,
                derivations
                    .iter()
                    .flat_map(|derivation| &derivation.edits)
                    .map(Edit::size)
                    .sum::<usize>(),
            ),
            contract,
        ));
    }
    Ok(costs
        .into_iter()
        .min_by_key(|(cost, _)| *cost)
        .map_or(OLDEST_KNOWN, |(_, contract)| contract))
}

/// Puts each edit with the most nodes that have it, as it is or but for their own name and address.
fn shared(derivations: &[Derivation]) -> BTreeMap<Scope, Vec<Edit>> {
    let forms = |derivation: &Derivation| {
        Vec::from_iter(
            derivation
                .edits
                .iter()
                .map(|edit| [edit.general(&derivation.inputs), edit.clone()]),
        )
    };
    let mut left = Vec::from_iter(derivations.iter().map(forms));
    let mut scopes = BTreeMap::<_, Vec<_>>::new();
    while let Some(edit) = left.iter().flatten().next().cloned() {
        let holders = |form: usize| {
            Vec::from_iter(
                (0..derivations.len())
                    .filter(|node| left[*node].iter().any(|own| own[form] == edit[form])),
            )
        };
        let [general, literal] = [0, 1].map(holders);
        let (form, nodes) = if general.len() > literal.len() {
            (0, general)
        } else {
            (1, literal)
        };
        for node in &nodes {
            left[*node].retain(|own| own[form] != edit[form]);
        }
        scopes
            .entry(Scope::of(nodes, derivations))
            .or_default()
            .push(edit[form].clone());
    }
    scopes
}

/// Versions are the cluster file's to say, also while an upgrade is half done.
fn as_versioned(config: &Config, inputs: &Inputs) -> Config {
    let versioned = KubeComponent::ALL
        .into_iter()
        .filter(|binary| config.component_version(*binary).is_some());
    versioned.fold(config.clone(), |config, binary| {
        config.with_component_version(binary, &inputs.kubernetes)
    })
}

impl<'a> Derivation<'a> {
    fn find(
        target_config: &TargetConfig,
        contract: Minor,
        bundle: &'a Bundle,
    ) -> Result<Self, Problems> {
        let inputs = Inputs {
            contract,
            ..target_config.inputs.clone()
        };
        let live = as_versioned(&target_config.config, &inputs);
        let target = render(&inputs, bundle, Some(&live), &[], &BTreeMap::new()).map_err(
            |mut problems| {
                for problem in &mut problems.0 {
                    problem.message =
                        format!("the config of {}: {}", inputs.node_name, problem.message);
                    problem.line = None;
                }
                problems
            },
        )?;
        let mut derivation = Self {
            edits: search::edits(&inputs, bundle, &target.config)?,
            target: target.config,
            inputs,
            bundle,
        };
        // kedge adds some things by itself, such as the VIP.
        let vip = if derivation.inputs.is_nocloud {
            derivation.inputs.vip
        } else {
            None
        };
        let plain = Inputs {
            vip,
            ..derivation.inputs.clone()
        };
        if let Ok(unpatched) = render(&plain, bundle, None, &[], &BTreeMap::new()) {
            for added in search::edits(&derivation.inputs, bundle, &unpatched.config)? {
                let rest: Vec<_> = derivation
                    .edits
                    .iter()
                    .filter(|edit| **edit != added)
                    .cloned()
                    .collect();
                if derivation.is_rendered_by(&[&rest]) {
                    derivation.edits = rest;
                }
            }
        }
        Ok(derivation)
    }

    fn versioned_images(&self) -> impl Iterator<Item = String> {
        let tag = format!(":{}", self.inputs.kubernetes);
        let images = KubeComponent::ALL
            .into_iter()
            .filter_map(|binary| self.target.component_image(binary));
        images.filter(move |image| {
            image
                .trim_end_matches("-slim")
                .trim_end_matches("-fat")
                .ends_with(&tag)
        })
    }

    fn is_rendered_by(&self, layers: &[&[Edit]]) -> bool {
        let files = layers
            .iter()
            .flat_map(|edits| Patches::of(edits).in_order());
        let Ok(patches) = files
            .map(|file| Patch::new("", file))
            .collect::<Result<Vec<_>, _>>()
        else {
            return false;
        };
        let rendered = render(
            &self.inputs,
            self.bundle,
            None,
            &Vec::from_iter(&patches),
            &BTreeMap::new(),
        );
        rendered.is_ok_and(|rendered| rendered.config == self.target)
    }
}
