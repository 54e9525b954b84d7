//! What it takes to set each option of a VM.

use super::devices::Drive;
use super::is_cloud_init_key;
use super::nic::Nic;
use crate::proxmox::access::Caller;
use crate::proxmox::api::{Call, Error};
use crate::proxmox::storage::owner_in;
use crate::proxmox::{Proxmox, property};

/// Any one of them will do. None for an option that only root may set.
fn privileges_for(key: &str, value: &str) -> Option<&'static [&'static str]> {
    Some(match property::family(key) {
        "cores" | "sockets" | "cpu" | "cpulimit" | "cpuunits" | "numa" | "smp" | "vcpus" => {
            &["VM.Config.CPU"]
        }
        "memory" | "balloon" | "shares" | "allow-ksm" => &["VM.Config.Memory"],
        "net" => &["VM.Config.Network"],
        "boot" | "bootdisk" | "unused" | "vmstatestorage" | "virtiofs" => &["VM.Config.Disk"],
        "acpi" | "hotplug" | "kvm" | "machine" | "scsihw" | "smbios" | "tablet" | "vga"
        | "watchdog" | "audio" | "hostpci" | "usb" | "serial" | "rng" => &["VM.Config.HWType"],
        "agent" | "autostart" | "bios" | "description" | "keyboard" | "localtime"
        | "migrate_downtime" | "migrate_speed" | "name" | "onboot" | "ostype" | "protection"
        | "reboot" | "startdate" | "startup" | "tags" | "tdf" | "template" => {
            &["VM.Config.Options"]
        }
        "freeze" => &["VM.PowerMgmt"],
        _ if is_cloud_init_key(key) => &["VM.Config.Cloudinit", "VM.Config.Network"],
        _ if Drive::of(key, value)?.is_disk() => &["VM.Config.Disk"],
        _ => &["VM.Config.CDROM"],
    })
}

impl Proxmox {
    /// A VM that is being made in a pool already has the pool's privileges.
    pub(super) fn require_on_vm(
        &self,
        call: &Call,
        vmid: u32,
        privileges: &[&str],
    ) -> Result<(), Error> {
        if call
            .get("pool")
            .is_some_and(|pool| self.may_any(call.caller, &format!("/pool/{pool}"), privileges))
        {
            return Ok(());
        }
        self.require_any(call.caller, &format!("/vms/{vmid}"), privileges)
    }

    /// To set an option to this value, or to delete one that has it.
    pub(super) fn require_option(&self, call: &Call, key: &str, value: &str) -> Result<(), Error> {
        if call.caller == Caller::Root {
            return Ok(());
        }
        let privileges = privileges_for(key, value)
            .ok_or_else(|| format!("only root can set '{key}' config"))?;
        self.require_on_vm(call, call.vmid(), privileges)?;
        match property::family(key) {
            "startup" => self.require(call.caller, "/", "Sys.Modify"),
            _ if value.is_empty() => Ok(()),
            "serial" if value != "socket" => {
                Err(format!("only root can modify '{key}' config for real devices").into())
            }
            "hostpci" | "usb" => self.require_device(call.caller, key, value),
            "rng" if value.contains("/dev/hwrng") => {
                self.require(call.caller, "/mapping/hwrng", "Mapping.Use")
            }
            _ if Drive::of(key, value).is_some_and(|drive| drive.is_cloud_init()) => {
                self.require_on_vm(call, call.vmid(), &["VM.Config.Cloudinit"])
            }
            _ => Ok(()),
        }
    }

    /// Anyone but root gets a host's PCI or USB device only by a mapping.
    pub(super) fn require_device(
        &self,
        caller: Caller,
        key: &str,
        value: &str,
    ) -> Result<(), Error> {
        let device = property::parse(value, "host");
        let (bus, unmapped) = if key.starts_with("usb") {
            ("usb", "real")
        } else {
            ("pci", "non-mapped")
        };
        match (device.get("host"), device.get("mapping")) {
            _ if caller == Caller::Root => Ok(()),
            (Some(host), _) if host.eq_ignore_ascii_case("spice") => Ok(()),
            (Some(_), _) => {
                Err(format!("only root can set '{key}' config for {unmapped} devices").into())
            }
            (None, None) => Err("either 'host' or 'mapping' must be set.".into()),
            _ if device.contains_key("romfile") => {
                Err(Error::field(key, "only root@pam can set 'romfile' option"))
            }
            (None, Some(name)) => {
                self.require(caller, &format!("/mapping/{bus}/{name}"), "Mapping.Use")
            }
        }
    }

    /// The storage, volumes or bridge that a new value names must be there for it, and the caller's.
    pub(super) fn require_resources(
        &self,
        call: &Call,
        key: &str,
        value: &str,
    ) -> Result<(), Error> {
        let Some(drive) = Drive::of(key, value) else {
            return self.require_use(
                call.caller,
                (key == "vmstatestorage").then_some(value),
                key,
                value,
            );
        };
        match drive.storage() {
            None if drive.volume == "none" => {}
            None if drive.volume == "cdrom" && !drive.is_disk() => {
                self.require(call.caller, "/", "Sys.Console")?
            }
            Some(storage) if drive.volume.ends_with(":cloudinit") => _ = self.storage(storage)?,
            Some(storage) if drive.new_size().is_some() && drive.is_disk() => {
                self.require_use(call.caller, Some(storage), "", "")?;
                self.storage_for_images(storage)?;
            }
            _ => {
                self.require_existing(call, &drive.volume)?;
                if drive.is_iso() && drive.is_disk() {
                    return Err(Error::field(
                        key,
                        "explicit 'media=cdrom' is required for iso images",
                    ));
                }
                if drive.storage().is_some()
                    && !["iso", "images"].contains(&content_of(&drive.volume))
                {
                    return Err(Error::field(
                        key,
                        "content type needs to be 'images' or 'iso'",
                    ));
                }
            }
        }
        let Some(source) = drive.options.get("import-from") else {
            return Ok(());
        };
        self.require_existing(call, source)?;
        match content_of(source) {
            "import" => Ok(()),
            "images" => match source.split_once(':').and_then(|(_, name)| owner_in(name)) {
                Some(owner) => self.require(call.caller, &format!("/vms/{owner}"), "VM.Clone"),
                None => Ok(()),
            },
            other => Err(Error::field(
                key,
                format!("{source} has wrong type '{other}' - needs to be 'images' or 'import'"),
            )),
        }
    }

    /// The right to allocate on a storage, and to a NIC's bridge.
    pub(super) fn require_use(
        &self,
        caller: Caller,
        storage: Option<&str>,
        key: &str,
        value: &str,
    ) -> Result<(), Error> {
        if let Some(storage) = storage {
            self.require(
                caller,
                &format!("/storage/{storage}"),
                "Datastore.AllocateSpace",
            )?;
        }
        let options = Nic::of(key, value)
            .map(|nic| nic.options)
            .unwrap_or_default();
        let Some(bridge) = options.get("bridge") else {
            return Ok(());
        };
        let tag = options
            .get("tag")
            .map(|tag| format!("/{tag}"))
            .unwrap_or_default();
        self.require(
            caller,
            &format!("/sdn/zones/{}/{bridge}{tag}", self.zone_of(bridge)),
            "SDN.Use",
        )
    }

    /// Whether it exists shows only later.
    fn require_existing(&self, call: &Call, volume: &str) -> Result<(), Error> {
        match volume.split_once(':').filter(|_| !volume.starts_with('/')) {
            Some((storage, name)) => {
                self.check_volume_name(&*self.storage(storage)?, name)?;
                self.require_volume(call.caller, volume, Some(call.vmid()))
            }
            None if call.caller == Caller::Root => Ok(()),
            None => Err("Only root can pass arbitrary filesystem paths.".into()),
        }
    }
}

fn content_of(volume: &str) -> &'static str {
    let mut kinds = ["iso", "import", "vztmpl", "backup", "snippets"].into_iter();
    kinds
        .find(|kind| volume.contains(&format!(":{kind}/")))
        .unwrap_or("images")
}
