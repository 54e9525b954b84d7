//! The keys of a VM's config. Those that change nothing in the simulator are mostly taken as any
//! text.

use super::formats::{
    ADDRESS, BRIDGE_ID, CONFIG_ID, DNS_NAME, IPV4, IPV4_CONFIG, IPV6, IPV6_CONFIG, MAC, SIZE, TAG,
    URL_ENCODED, UUID, VOLUME,
};
use super::schema::Kind::{Boolean, Format, Integer, ListOf, Number, OneOf, Properties, Text};
use super::schema::{
    self, ANY_TEXT, NATURAL, POSITIVE, Parameter, find, new_in_9, numbered, optional, required,
};
use crate::Pve;

pub const NIC_MODELS: &str = "virtio e1000 e1000e e1000-82540em e1000-82544gc e1000-82545em i82551 i82557b i82559er \
    ne2k_isa ne2k_pci pcnet rtl8139 vmxnet3";

const NIC: &[Parameter] = &[
    optional("model", OneOf(NIC_MODELS)),
    optional(NIC_MODELS, Format(MAC)),
    optional("macaddr", Format(MAC)),
    optional("bridge", Format(BRIDGE_ID)),
    optional("firewall link_down", Boolean),
    optional("mtu", Integer(1, 65520)),
    optional("queues", Integer(0, 64)),
    optional("rate", Number(f64::MAX)),
    optional("tag", Integer(1, 4094)),
    optional("trunks", ANY_TEXT),
];

const VOLUME_FIELDS: &[Parameter] = &[
    optional("file volume import-from", Format(VOLUME)),
    optional("format", OneOf("raw qcow qed qcow2 vmdk cloop")),
    optional("size", Format(SIZE)),
];

const DRIVE: &[Parameter] = &[
    optional("aio", OneOf("native threads io_uring")),
    optional("backup detect_zeroes replicate shared snapshot", Boolean),
    optional(
        "bps bps_rd bps_wr iops iops_rd iops_wr iops_max iops_rd_max iops_wr_max",
        NATURAL,
    ),
    optional(
        "mbps mbps_rd mbps_wr mbps_max mbps_rd_max mbps_wr_max",
        Number(f64::MAX),
    ),
    optional(
        "cache",
        OneOf("none writethrough writeback unsafe directsync"),
    ),
    optional("discard", OneOf("ignore on")),
    optional("media", OneOf("cdrom disk")),
    optional("rerror", OneOf("ignore report stop")),
    optional("werror", OneOf("enospc ignore report stop")),
    optional("serial", Format(URL_ENCODED)),
];

const EMULATED: &[Parameter] = &[optional("ssd", Boolean), optional("wwn", Text(18))];
const PARAVIRTUAL: &[Parameter] = &[optional("iothread ro", Boolean)];
const SCSI: &[Parameter] = &[
    optional("queues", Integer(2, i64::MAX)),
    optional("scsiblock", Boolean),
    optional("product vendor", Text(16)),
];
const EFI: &[Parameter] = &[
    optional("efitype", OneOf("2m 4m")),
    optional("pre-enrolled-keys", Boolean),
];
const TPM: &[Parameter] = &[optional("version", OneOf("v1.2 v2.0"))];

const AGENT: &[Parameter] = &[
    required("enabled", Boolean),
    optional("fstrim_cloned_disks freeze-fs-on-backup", Boolean),
    new_in_9("freeze-fs guest-fsfreeze", Boolean),
    optional("type", OneOf("virtio isa")),
];

const CPU: &[Parameter] = &[
    optional(
        "cputype flags hv-vendor-id phys-bits guest-phys-bits reported-model",
        ANY_TEXT,
    ),
    optional("hidden", Boolean),
];

const IP_CONFIG: &[Parameter] = &[
    optional("ip", Format(IPV4_CONFIG)),
    optional("gw", Format(IPV4)),
    optional("ip6", Format(IPV6_CONFIG)),
    optional("gw6", Format(IPV6)),
];

const SMBIOS: &[Parameter] = &[
    optional("uuid", Format(UUID)),
    optional("base64", Boolean),
    optional("family manufacturer product serial sku version", ANY_TEXT),
];

const PCI: &[Parameter] = &[
    optional(
        "host mdev romfile device-id vendor-id sub-device-id sub-vendor-id",
        ANY_TEXT,
    ),
    optional("mapping", Format(CONFIG_ID)),
    optional("pcie rombar x-vga legacy-igd", Boolean),
];

const MACHINE: &[Parameter] = &[
    optional(
        "type",
        Format(schema::Format("machine type", |name| {
            ["pc", "q35", "virt"]
                .iter()
                .any(|known| name.starts_with(known))
        })),
    ),
    optional("viommu", OneOf("intel virtio")),
    optional("enable-s3 enable-s4", Boolean),
];

pub const OPTIONS: &[Parameter] = &[
    optional("name", Format(DNS_NAME)),
    optional("description", Text(8192)),
    optional("tags", ListOf(TAG)),
    optional(
        "acpi autostart ciupgrade freeze keephugepages kvm localtime numa onboot",
        Boolean,
    ),
    optional("protection reboot tablet tdf template", Boolean),
    new_in_9("allow-ksm", Boolean),
    optional("cores sockets smp vcpus", POSITIVE),
    optional("balloon migrate_speed", NATURAL),
    optional("cpuunits", Integer(1, 262_144)),
    optional("shares", Integer(0, 50_000)),
    optional("cpulimit", Number(128.0)),
    optional("migrate_downtime", Number(f64::MAX)),
    optional(
        "memory",
        Properties(&[&[required("current", Integer(16, i64::MAX))]], "current"),
    ),
    optional("cpu", Properties(&[CPU], "cputype")),
    optional("agent", Properties(&[AGENT], "enabled")),
    optional("machine", Properties(&[MACHINE], "type")),
    optional("smbios1", Properties(&[SMBIOS], "")),
    optional(
        "boot",
        Properties(
            &[&[
                optional("order", ListOf(CONFIG_ID)),
                optional("legacy", Text(4)),
            ]],
            "legacy",
        ),
    ),
    optional(
        "startup",
        Format(schema::Format("startup order", |text| {
            let is_part = |part: &str| {
                let number = ["order=", "up=", "down="]
                    .iter()
                    .find_map(|key| part.strip_prefix(key));
                number.unwrap_or(part).parse::<u64>().is_ok()
            };
            !["", "0"].contains(&text)
                && text
                    .split(',')
                    .filter(|part| !part.trim().is_empty())
                    .all(is_part)
        })),
    ),
    optional("arch", OneOf("x86_64 aarch64")),
    optional("bios", OneOf("seabios ovmf")),
    optional("hugepages", OneOf("any 2 1024")),
    optional(
        "lock",
        OneOf("backup clone create migrate rollback snapshot snapshot-delete suspending suspended"),
    ),
    optional(
        "ostype",
        OneOf("l24 l26 other solaris wxp w2k w2k3 w2k8 wvista win7 win8 win10 win11"),
    ),
    optional(
        "scsihw",
        OneOf("lsi lsi53c810 megasas pvscsi virtio-scsi-pci virtio-scsi-single"),
    ),
    optional("citype", OneOf("nocloud configdrive2 opennebula")),
    optional("nameserver", ListOf(ADDRESS)),
    optional("sshkeys", Format(URL_ENCODED)),
    optional("cicustom cipassword ciuser searchdomain", ANY_TEXT),
    optional(
        "affinity amd-sev args audio0 bootdisk hookscript hotplug ivshmem rng0",
        ANY_TEXT,
    ),
    new_in_9("intel-tdx", ANY_TEXT),
    optional(
        "keyboard",
        OneOf(
            "da de de-ch en-gb en-us es fi fr fr-be fr-ca fr-ch hu is it ja lt mk nl no pl pt pt-br sl sv tr",
        ),
    ),
    optional(
        "spice_enhancements startdate vga vmgenid vmstatestorage watchdog",
        ANY_TEXT,
    ),
    optional("efidisk0", Properties(&[VOLUME_FIELDS, EFI], "file")),
    optional("tpmstate0", Properties(&[VOLUME_FIELDS, TPM], "file")),
    numbered(
        "ide",
        4,
        Properties(&[VOLUME_FIELDS, DRIVE, EMULATED], "file"),
    ),
    numbered(
        "sata",
        6,
        Properties(&[VOLUME_FIELDS, DRIVE, EMULATED], "file"),
    ),
    numbered(
        "scsi",
        31,
        Properties(&[VOLUME_FIELDS, DRIVE, EMULATED, PARAVIRTUAL, SCSI], "file"),
    ),
    numbered(
        "virtio",
        16,
        Properties(&[VOLUME_FIELDS, DRIVE, PARAVIRTUAL], "file"),
    ),
    numbered("unused", 255, Format(VOLUME)),
    numbered("net", 32, Properties(&[NIC], "model")),
    numbered("ipconfig", 32, Properties(&[IP_CONFIG], "")),
    numbered("hostpci", 16, Properties(&[PCI], "host")),
    numbered(
        "usb",
        14,
        Properties(
            &[&[
                optional("host mapping", ANY_TEXT),
                optional("usb3", Boolean),
            ]],
            "host",
        ),
    ),
    numbered(
        "serial",
        4,
        Format(schema::Format("serial port", |port| {
            port == "socket" || port.starts_with("/dev/")
        })),
    ),
    numbered("numa", 8, ANY_TEXT),
    numbered("parallel", 3, ANY_TEXT),
    numbered("virtiofs", 10, ANY_TEXT),
];

pub fn is_option(key: &str) -> bool {
    find(&[OPTIONS], key, Pve::V9).is_some()
}

/// These read back as JSON numbers, and all others as strings.
pub fn is_numeric_option(key: &str) -> bool {
    find(&[OPTIONS], key, Pve::V9)
        .is_some_and(|option| matches!(option.kind, Boolean | Integer(..)))
}
