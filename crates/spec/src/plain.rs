//! A Proxmox's `vms`: guests that kedge sets up through cloud-init, and no further.

use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use url::Url;

use super::format::{self, CloudImage, Label, NODE_ONLY};
use super::guest::{self, Layers, VmInputs};
use super::{Source, checks};
use kedge_base::problem::Problem;
use kedge_model::{Download, Properties, Sdn, VmSource, VmSpec, derived_vmid};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// `source` is the Proxmox's key.
pub fn read(
    site: &str,
    name: &str,
    vm: &format::Vm,
    sdn: &Sdn,
    source: &Source,
) -> Result<VmSpec, Problem> {
    Label::try_from(name.to_owned()).map_err(|rule| source.problem(&["vms", name], rule))?;
    let layers = Layers::new(source, vec![vec!["vms", name]]);
    if let Some(key) = NODE_ONLY.into_iter().find(|key| layers.has(key)) {
        return Err(layers.problem(&[key], "only a node's VM has this key"));
    }
    let base = match (vm.template, &vm.image, &vm.iso) {
        (Some(template), None, None) => VmSource::Template(template),
        (None, Some(image), None) => VmSource::Image(Arc::new(download(image, &layers)?)),
        (None, None, Some(volume)) => guest::iso_volume(volume, &layers)?,
        _ => {
            return Err(layers.problem(
                &[],
                "a VM needs exactly one of `image`, `template` and `iso`",
            ));
        }
    };
    if vm.host.is_some() && !vm.hosts.is_empty() {
        return Err(layers.problem(&["hosts"], "give `host` or `hosts`, not both"));
    }
    let mut settings = guest::resolver(&vm.dns, vm.domain.as_ref());
    if let Some(user) = &vm.user {
        settings.insert("ciuser".into(), Properties::plain(&user.0));
    }
    let keys = ssh_keys(vm.ssh_keys.as_ref().map_or(&[], |keys| keys.all()));
    if let Some(keys) = keys.map_err(|why| layers.problem(&["sshKeys"], why))? {
        settings.insert("sshkeys".into(), keys);
    }
    let vmid = vm.vmid.unwrap_or_else(|| derived_vmid([site, "vm", name]));
    checks::vmid(vmid).map_err(|why| layers.problem(&["vmid"], why))?;
    let inputs = VmInputs {
        site,
        name,
        vmid,
        host: vm.host.as_ref(),
        allowed_hosts: &vm.hosts,
        group: String::new(),
        base,
        settings,
        ha: vm.ha.is_some_and(|ha| ha.0),
        is_talos: false,
    };
    guest::read(inputs, vm, &layers, sdn)
}

/// Proxmox stores them percent-encoded.
fn ssh_keys(entries: &[String]) -> Result<Option<Properties>, &'static str> {
    let lines = entries
        .iter()
        .flat_map(|entry| entry.lines())
        .map(str::trim);
    let keys: Vec<_> = lines
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .collect();
    if !keys.iter().all(|key| {
        key.split_whitespace()
            .skip(1)
            .any(|word| word.starts_with("AAAA"))
    }) {
        return Err("expected public keys, each as a line of authorized_keys");
    }
    Ok((!keys.is_empty())
        .then(|| Properties::plain(utf8_percent_encode(&keys.join("\n"), ESCAPED))))
}

fn download(image: &CloudImage, layers: &Layers) -> Result<Download, Problem> {
    let problem = |key, message| layers.problem(&["image", key], message);
    let url = Url::parse(image.url.trim())
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()));
    let url = url
        .filter(|url| url.password().is_none())
        .ok_or_else(|| problem("url", "expected an HTTP or HTTPS URL"))?;
    let (stem, extension) = url
        .path()
        .rsplit('/')
        .next()
        .and_then(|file| file.rsplit_once('.'))
        .unwrap_or_default();
    let may_be_raw = extension == "img";
    let extension = match extension {
        "qcow2" | "img" => "qcow2",
        "raw" => "raw",
        "vmdk" => "vmdk",
        _ => {
            return Err(problem(
                "url",
                "Proxmox imports only an uncompressed .qcow2, .img, .raw or .vmdk",
            ));
        }
    };
    // As a list of sums has it, the file's name follows.
    let sum = image
        .checksum
        .split_whitespace()
        .next()
        .and_then(|sum| sum.rsplit(':').next())
        .unwrap_or_default();
    let algorithm = match hex::decode(sum).map(|bytes| bytes.len()) {
        Ok(32) => "sha256",
        Ok(64) => "sha512",
        _ => {
            return Err(problem(
                "checksum",
                "expected a SHA-256 or SHA-512 in hexadecimal",
            ));
        }
    };
    let words = stem
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty());
    let title = format!(
        "{:.40}",
        words
            .chain(["image"])
            .take(3)
            .collect::<Vec<_>>()
            .join("-")
            .to_lowercase()
    );
    Ok(Download {
        url: url.to_string(),
        checksum: Some((algorithm, sum.to_lowercase())),
        title,
        extension,
        may_be_raw,
        schematic: None,
        has_agent: false,
    })
}
