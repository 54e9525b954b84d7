//! The CPU types and flags that a VM may be given.

use super::schema::is_among;
use crate::Pve;
use crate::proxmox::Section;

const MODELS: &str = "host max kvm32 kvm64 qemu32 qemu64 x86-64-v2 x86-64-v2-AES x86-64-v3 x86-64-v4 \
    486 pentium pentium2 pentium3 coreduo core2duo Conroe Penryn Nehalem Nehalem-IBRS Westmere Westmere-IBRS \
    SandyBridge SandyBridge-IBRS IvyBridge IvyBridge-IBRS Haswell Haswell-IBRS Haswell-noTSX Haswell-noTSX-IBRS \
    Broadwell Broadwell-IBRS Broadwell-noTSX Broadwell-noTSX-IBRS Skylake-Client Skylake-Client-IBRS \
    Skylake-Client-noTSX-IBRS Skylake-Client-v4 Skylake-Server Skylake-Server-IBRS Skylake-Server-noTSX-IBRS \
    Skylake-Server-v4 Skylake-Server-v5 Cascadelake-Server Cascadelake-Server-v2 Cascadelake-Server-noTSX \
    Cascadelake-Server-v4 Cascadelake-Server-v5 Cooperlake Cooperlake-v2 KnightsMill Icelake-Client \
    Icelake-Client-noTSX Icelake-Server Icelake-Server-noTSX Icelake-Server-v3 Icelake-Server-v4 Icelake-Server-v5 \
    Icelake-Server-v6 SapphireRapids SapphireRapids-v2 GraniteRapids athlon phenom Opteron_G1 Opteron_G2 Opteron_G3 \
    Opteron_G4 Opteron_G5 EPYC EPYC-IBPB EPYC-v3 EPYC-v4 EPYC-Rome EPYC-Rome-v2 EPYC-Rome-v3 EPYC-Rome-v4 \
    EPYC-Milan EPYC-Milan-v2 EPYC-Genoa";
const MODELS_NEW_IN_9: &str = "Icelake-Server-v7 SapphireRapids-v3 SapphireRapids-v4 GraniteRapids-v2 GraniteRapids-v3 \
    SierraForest SierraForest-v2 SierraForest-v3 ClearwaterForest EPYC-v5 EPYC-Rome-v5 EPYC-Milan-v3 EPYC-Genoa-v2 \
    EPYC-Turin a64fx cortex-a35 cortex-a53 cortex-a55 cortex-a57 cortex-a710 cortex-a72 cortex-a76 neoverse-n1 \
    neoverse-n2 neoverse-v1";
const FLAGS: &str = "pcid spec-ctrl ibpb ssbd virt-ssbd amd-ssbd amd-no-ssb pdpe1gb md-clear hv-tlbflush hv-evmcs aes";

/// The cluster defines no CPU model of its own.
pub fn check(cpu: &Section, version: Pve) -> Result<(), String> {
    let model = cpu.get("cputype").ok_or("CPU is missing cputype")?;
    if let Some(name) = model.strip_prefix("custom-") {
        return Err(format!("Custom cputype '{name}' not found"));
    }
    if !(is_among(MODELS, model) || version == Pve::V9 && is_among(MODELS_NEW_IN_9, model)) {
        return Err(format!(
            "Built-in cputype '{model}' is not defined (missing 'custom-' prefix?)"
        ));
    }
    let allowed = match version {
        Pve::V8 => FLAGS.to_owned(),
        Pve::V9 => format!("nested-virt {FLAGS}"),
    };
    let mut flags = cpu
        .get("flags")
        .into_iter()
        .flat_map(|flags| flags.split(';'));
    if !flags.all(|flag| is_among(&allowed, flag.trim_start_matches(['+', '-']))) {
        return Err(format!(
            "VM-specific CPU flags must be a subset of: {}",
            allowed.replace(' ', ", ")
        ));
    }
    if cpu.contains_key("reported-model") {
        return Err("Property 'reported-model' not allowed in VM-specific CPU config.".to_owned());
    }
    Ok(())
}
