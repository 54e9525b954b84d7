//! Patching in reverse: from finished configs to the smallest patches that render them.

mod edit;
mod search;

use std::collections::BTreeMap;

use edit::Edit;
pub use edit::Patches;

use super::compatibility::{NEWEST_KNOWN, OLDEST_KNOWN};
use super::{Bundle, Config, Inputs, KubeComponent, Patch, render};
use crate::model::{Minor, Role};
use crate::problem::Problems;

/// A node, and the config that it is to have. The contract in `inputs` is only a start.
pub struct Specimen {
    pub inputs: Inputs,
    pub config: Config,
}

pub struct Derived {
    pub contract: Minor,
    pub all: Patches,
    pub by_role: BTreeMap<Role, Patches>,
    /// In the order of the specimens.
    pub nodes: Vec<DerivedNode>,
}

pub struct DerivedNode {
    pub patches: Patches,
    /// Its whole config, if no patch gives it.
    pub ready_made: Option<Config>,
    /// Where kedge insists on a value that the specimen lacks.
    pub additions: Vec<String>,
}

/// One node's way from a generated config to its own.
struct Way<'a> {
    inputs: Inputs,
    bundle: &'a Bundle,
    target: Config,
    edits: Vec<Edit>,
}

pub fn derive(specimens: &[Specimen], bundle: &Bundle) -> Result<Derived, Problems> {
    let contract = nearest_contract(specimens, bundle)?;
    let ways = specimens.iter().map(|specimen| Way::find(specimen, contract, bundle));
    let ways = ways.collect::<Result<Vec<_>, _>>()?;
    let mut own: Vec<_> = ways.iter().map(|way| way.edits.clone()).collect();
    let of_role = |role| Vec::from_iter((0..ways.len()).filter(|index| ways[*index].inputs.role == role));
    let groups = [Role::ControlPlane, Role::Worker].map(|role| (role, of_role(role)));
    // What suits every control plane may not suit the first worker.
    let everyone = if groups[1].1.is_empty() { Vec::new() } else { Vec::from_iter(0..ways.len()) };
    let mut all = share(&ways, &mut own, &everyone);
    let mut by_role = BTreeMap::from(groups.map(|(role, group)| (role, share(&ways, &mut own, &group))));

    if !ways.iter().zip(&own).all(|(way, own)| way.is_rendered_by(&[&all, &by_role[&way.inputs.role], own])) {
        (all, by_role, own) = (Vec::new(), BTreeMap::new(), ways.iter().map(|way| way.edits.clone()).collect());
    }
    let node = |((way, own), specimen): ((&Way, Vec<Edit>), &Specimen)| {
        let is_patched = !by_role.is_empty() || way.is_rendered_by(&[&own]);
        let live = as_versioned(&specimen.config, &way.inputs).with_installer_image(&way.inputs.installer_image);
        DerivedNode {
            patches: Patches::of(if is_patched { &own } else { &[] }),
            ready_made: (!is_patched).then(|| way.target.clone()),
            additions: way.target.diff(&live, way.inputs.talos.minor()).into_iter().map(|found| found.path).collect(),
        }
    };
    let nodes = ways.iter().zip(own).zip(specimens).map(node).collect();
    let by_role = by_role.iter().map(|(role, edits)| (*role, Patches::of(edits))).collect();
    Ok(Derived { contract, all: Patches::of(&all), by_role, nodes })
}

/// The newest of those that need the fewest edits, judged by one node of each role.
fn nearest_contract(specimens: &[Specimen], bundle: &Bundle) -> Result<Minor, Problems> {
    let samples = BTreeMap::from_iter(specimens.iter().map(|specimen| (specimen.inputs.role, specimen)));
    let newest = specimens.iter().map(|specimen| specimen.inputs.contract).fold(NEWEST_KNOWN, Minor::min);
    let mut costs = Vec::new();
    for contract in (OLDEST_KNOWN.minor..=newest.max(OLDEST_KNOWN).minor).rev().map(Minor::v1) {
        let ways = samples.values().map(|specimen| Way::find(specimen, contract, bundle));
        let ways = ways.collect::<Result<Vec<_>, _>>()?;
        let failures = ways.iter().filter(|way| !way.is_rendered_by(&[&way.edits])).count();
        costs.push(((failures, ways.iter().flat_map(|way| &way.edits).map(Edit::size).sum::<usize>()), contract));
    }
    Ok(costs.into_iter().min_by_key(|(cost, _)| *cost).map_or(OLDEST_KNOWN, |(_, contract)| contract))
}

/// Takes out of each node's edits those that the whole group has, as they are or but for its name and address.
fn share(ways: &[Way], own: &mut [Vec<Edit>], group: &[usize]) -> Vec<Edit> {
    let [first, _, ..] = *group else { return Vec::new() };
    let mut shared = Vec::new();
    for edit in own[first].clone() {
        for is_general in [false, true] {
            let form =
                |edit: &Edit, node: usize| if is_general { edit.general(&ways[node].inputs) } else { edit.clone() };
            let wanted = form(&edit, first);
            let places = group.iter().map(|node| own[*node].iter().position(|edit| form(edit, *node) == wanted));
            if let Some(places) = places.collect::<Option<Vec<_>>>() {
                group.iter().zip(places).for_each(|(node, place)| drop(own[*node].remove(place)));
                shared.push(wanted);
                break;
            }
        }
    }
    shared
}

/// Versions are the cluster file's to say, also while an upgrade is half done.
fn as_versioned(config: &Config, inputs: &Inputs) -> Config {
    let versioned = KubeComponent::ALL.into_iter().filter(|component| config.component_version(*component).is_some());
    versioned.fold(config.clone(), |config, component| config.with_component_version(component, &inputs.kubernetes))
}

impl<'a> Way<'a> {
    fn find(specimen: &Specimen, contract: Minor, bundle: &'a Bundle) -> Result<Self, Problems> {
        let inputs = Inputs { contract, ..specimen.inputs.clone() };
        let live = as_versioned(&specimen.config, &inputs);
        let target = render(&inputs, bundle, Some(&live), &[], &BTreeMap::new()).map_err(|mut problems| {
            let name = |message| format!("the config of {}: {message}", inputs.node_name);
            problems.0.iter_mut().for_each(|it| (it.message, it.line) = (name(it.message.clone()), None));
            problems
        })?;
        let mut way =
            Self { edits: search::edits(&inputs, bundle, &target.config)?, target: target.config, inputs, bundle };
        // kedge adds some things by itself, such as the VIP.
        if let Ok(unpatched) = render(&way.inputs, bundle, None, &[], &BTreeMap::new()) {
            for added in search::edits(&way.inputs, bundle, &unpatched.config)? {
                let rest: Vec<_> = way.edits.iter().filter(|edit| **edit != added).cloned().collect();
                if way.is_rendered_by(&[&rest]) {
                    way.edits = rest;
                }
            }
        }
        Ok(way)
    }

    fn is_rendered_by(&self, layers: &[&[Edit]]) -> bool {
        let files = layers.iter().flat_map(|edits| Patches::of(edits).in_order());
        let Ok(patches) = files.map(|file| Patch::new("", file)).collect::<Result<Vec<_>, _>>() else { return false };
        let rendered = render(&self.inputs, self.bundle, None, &Vec::from_iter(&patches), &BTreeMap::new());
        rendered.is_ok_and(|rendered| rendered.config == self.target)
    }
}
