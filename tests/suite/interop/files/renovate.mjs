// Takes Renovate's own steps from a config to the dependencies that it would look up, for many
// configs in one process. Arguments: Renovate's `dist` folder, and a file of {config, files}.
import { readFileSync } from "node:fs";

const [dist, cases] = process.argv.slice(2);
const from = (path) => import(`${dist}/${path}.js`);
const { getConfig } = await from("config/defaults");
const { getManagerConfig } = await from("config/index");
const { migrateConfig } = await from("config/migration");
const { massageConfig } = await from("config/massage");
const { resolveConfigPresets } = await from("config/presets/index");
const { mergeChildConfig } = await from("config/utils");
const { extractPackageFile } = await from("modules/manager/custom/regex/index");
const { applyPackageRules } = await from("util/package-rules/index");
const { getMatchingFiles } = await from("workers/repository/extract/file-match");

async function seen({ config: written, files }) {
  const migrated = massageConfig(migrateConfig(written).migratedConfig);
  const { config: resolved } = await resolveConfigPresets(migrated);
  // The presets bring hundreds of other rules, which each step would copy.
  resolved.packageRules &&= resolved.packageRules.filter((rule) => "enabled" in rule);
  const config = mergeChildConfig(getConfig(), migrateConfig(resolved).migratedConfig);
  const found = [];
  for (const custom of config.enabled ? config.customManagers : []) {
    const manager = mergeChildConfig(getManagerConfig(config, "regex"), custom);
    for (const packageFile of manager.enabled ? getMatchingFiles(manager, Object.keys(files)) : []) {
      for (const dep of extractPackageFile(files[packageFile], packageFile, manager)?.deps ?? []) {
        const ruled = await applyPackageRules({ ...manager, packageFile, packageName: dep.depName, ...dep });
        if (ruled.enabled !== false && !ruled.ignoreDeps.includes(dep.depName)) found.push(packageFile);
      }
    }
  }
  return found.sort();
}

const all = [];
for (const one of JSON.parse(readFileSync(cases))) all.push(await seen(one));
console.log(JSON.stringify(all));
