//! `options`: any key of Proxmox's that kedge has none of its own for.

use super::Layers;
use super::devices::{USE_A_MAPPING, option_value};
use crate::format::Options;
use kedge_base::problem::Problem;
use kedge_model::{Properties, Settings, family};

/// What kedge calls the keys that it has its own for.
const OWN: [(&str, &str); 10] = [
    ("scsi virtio sata ide unused cdrom", "`disk`, `disks` and `iso`"),
    ("net ipconfig", "`nics`"),
    ("efidisk bios", "`uefi`"),
    ("tpmstate", "`tpm`"),
    ("hostpci", "`pci`"),
    ("ciuser", "`user`"),
    ("sshkeys", "`sshKeys`"),
    ("nameserver", "`dns`"),
    ("searchdomain", "`domain`"),
    ("cpu cores sockets memory balloon machine onboot startup protection tags pool", "the key of that name"),
];
const ROOT_ONLY: &str = "args hookscript lock affinity arch hugepages keephugepages ivshmem parallel amd-sev intel-tdx \
    spice_enhancements";
/// kedge's own, Proxmox's own, unreadable once set, or no key of the config at all.
const UNMANAGEABLE: &str = "name description template meta vmgenid cipassword digest delete revert force skiplock \
    vmid node storage start archive";

pub fn add(settings: &mut Settings, options: &Options, layers: &Layers) -> Result<(), Problem> {
    for (key, text) in options {
        let (value, problem) =
            (Properties::parse(key, option_value(text)), |why: &str| layers.problem(&["options", key], why));
        let is_among = |words: &str| words.split(' ').any(|word| word == family(key));
        let is_raw = match family(key) {
            "hostpci" | "usb" => value.get("").is_some_and(|host| host != "spice"),
            "serial" => text.starts_with('/'),
            _ => false,
        };
        if is_raw {
            return Err(problem("Proxmox lets no token pass a device by its address").hint(USE_A_MAPPING));
        }
        if let Some((_, own)) = OWN.into_iter().find(|(keys, _)| is_among(keys)) {
            return Err(problem("kedge has a key of its own for this").hint(format!("use {own}")));
        }
        let is_key = key.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'));
        match () {
            _ if is_among(ROOT_ONLY) => return Err(problem("Proxmox lets only root set this, and no token")),
            _ if is_among(UNMANAGEABLE) => return Err(problem("kedge cannot keep this equal to Git")),
            _ if !is_key || text.trim().is_empty() || text.trim().contains('\n') => {
                return Err(problem("expected one of Proxmox's keys, in lower case, with a value on one line"));
            }
            _ => settings.insert(key.clone(), settings.get(key).cloned().unwrap_or_default().overlaid(&value)),
        };
    }
    Ok(())
}
