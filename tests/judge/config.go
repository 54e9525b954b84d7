package main

import (
	"context"
	"errors"

	"github.com/cosi-project/runtime/pkg/state"
	"github.com/cosi-project/runtime/pkg/state/impl/inmem"
	"github.com/cosi-project/runtime/pkg/state/impl/namespaced"
	"github.com/siderolabs/talos/pkg/machinery/config"
	"github.com/siderolabs/talos/pkg/machinery/config/configloader"
	"github.com/siderolabs/talos/pkg/machinery/config/configpatcher"
	"github.com/siderolabs/talos/pkg/machinery/config/encoder"
	"github.com/siderolabs/talos/pkg/machinery/config/generate"
	"github.com/siderolabs/talos/pkg/machinery/config/generate/secrets"
	"github.com/siderolabs/talos/pkg/machinery/config/machine"
	"github.com/siderolabs/talos/pkg/machinery/config/types/v1alpha1"
	"github.com/siderolabs/talos/pkg/machinery/resources/block"
)

type generation struct {
	// Secrets is the path of a bundle.
	Secrets                                 string
	Cluster, Endpoint, Contract, Kubernetes string
	Role, InstallDisk, InstallImage         string
}

// generateConfig does what `talosctl gen config` does with its default flags.
func generateConfig(in generation) (string, error) {
	bundle, err := secrets.LoadBundle(in.Secrets)
	if err != nil {
		return "", err
	}
	contract, err := config.ParseContractFromVersion(in.Contract)
	if err != nil {
		return "", err
	}
	role, err := machine.ParseType(in.Role)
	if err != nil {
		return "", err
	}
	input, err := generate.NewInput(in.Cluster, in.Endpoint, in.Kubernetes,
		generate.WithSecretsBundle(bundle),
		generate.WithVersionContract(contract),
		generate.WithInstallDisk(in.InstallDisk),
		generate.WithInstallImage(in.InstallImage),
		generate.WithClusterDiscovery(true),
	)
	if err != nil {
		return "", err
	}
	generated, err := input.Config(role)
	if err != nil {
		return "", err
	}
	return generated.EncodeString(encoder.WithComments(encoder.CommentsDisabled))
}

type patching struct {
	Base    string
	Patches []string
}

// patchConfig does what `talosctl machineconfig patch` does.
func patchConfig(in patching) (string, error) {
	var patches []configpatcher.Patch
	for _, text := range in.Patches {
		patch, err := configpatcher.LoadPatch([]byte(text))
		if err != nil {
			return "", err
		}
		patches = append(patches, patch)
	}
	patched, err := configpatcher.Apply(configpatcher.WithBytes([]byte(in.Base)), patches)
	if err != nil {
		return "", err
	}
	text, err := patched.Bytes()
	return string(text), err
}

// metal is the strictest of the modes that kedge's nodes run in.
type metal struct{}

func (metal) String() string        { return "metal" }
func (metal) RequiresInstall() bool { return true }
func (metal) InContainer() bool     { return false }

// validateConfig checks a config as a node with one disk does when it is applied, and returns the
// warnings.
func validateConfig(text string) ([]string, error) {
	loaded, err := configloader.NewFromBytes([]byte(text))
	if err != nil {
		return nil, err
	}
	ctx := context.Background()
	node := newState()
	disk := block.NewDisk(block.NamespaceName, "sda")
	disk.TypedSpec().DevPath = "/dev/sda"
	if err := node.Create(ctx, disk); err != nil {
		return nil, err
	}
	warnings, err := loaded.Validate(metal{})
	more, runtimeErr := loaded.RuntimeValidate(ctx, node, metal{})
	return append(append([]string{}, warnings...), more...), errors.Join(err, runtimeErr)
}

// conflicts lists the kinds of a config that cannot stand beside its v1alpha1 document.
func conflicts(text string) ([]string, error) {
	loaded, err := configloader.NewFromBytes([]byte(text))
	if err != nil {
		return nil, err
	}
	kinds := []string{}
	for _, document := range loaded.Documents() {
		check, ok := document.(interface{ V1Alpha1ConflictValidate(*v1alpha1.Config) error })
		if ok && check.V1Alpha1ConflictValidate(loaded.RawV1Alpha1()) != nil {
			kinds = append(kinds, document.Kind())
		}
	}
	return kinds, nil
}

func newState() state.State {
	return state.WrapCore(namespaced.NewState(inmem.Build))
}
