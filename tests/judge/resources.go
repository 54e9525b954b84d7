package main

import (
	"errors"

	cosi "github.com/cosi-project/runtime/api/v1alpha1"
	"github.com/cosi-project/runtime/pkg/resource"
	"github.com/cosi-project/runtime/pkg/resource/protobuf"
	talosconfig "github.com/siderolabs/talos/pkg/machinery/config"
	"github.com/siderolabs/talos/pkg/machinery/constants"
	"github.com/siderolabs/talos/pkg/machinery/extensions"
	"github.com/siderolabs/talos/pkg/machinery/nethelpers"
	"github.com/siderolabs/talos/pkg/machinery/resources/config"
	_ "github.com/siderolabs/talos/pkg/machinery/resources/etcd"
	"github.com/siderolabs/talos/pkg/machinery/resources/hardware"
	"github.com/siderolabs/talos/pkg/machinery/resources/k8s"
	"github.com/siderolabs/talos/pkg/machinery/resources/network"
	"github.com/siderolabs/talos/pkg/machinery/resources/runtime"
	_ "github.com/siderolabs/talos/pkg/machinery/resources/v1alpha1"
	"github.com/siderolabs/talos/pkg/machinery/version"
	"gopkg.in/yaml.v2"
)

// sampleResources has one of each resource that kedge reads. The types, namespaces, ids and YAML
// keys are Talos's; tests/suite/interop/judge/resources.rs expects the values.
func sampleResources(live talosconfig.Provider) []resource.Resource {
	status := runtime.NewMachineStatus()
	status.TypedSpec().Stage = runtime.MachineStageRunning
	status.TypedSpec().Status.UnmetConditions = []runtime.UnmetCondition{{Name: "nodeReady", Reason: "not ready: no CNI"}}

	running := runtime.NewVersion()
	running.TypedSpec().Version = version.Tag

	security := runtime.NewSecurityStateSpec(runtime.NamespaceName)
	security.TypedSpec().SecureBoot = true

	// Unquoted, this id would be a number.
	schematic := runtime.NewExtensionStatus(runtime.NamespaceName, "0")
	schematic.TypedSpec().Metadata = extensions.Metadata{Name: "schematic", Version: "1234e567"}

	system := hardware.NewSystemInformation(hardware.SystemInformationID)
	system.TypedSpec().UUID = "0A1B2C3D-0000-4000-8000-000000000001"

	link := network.NewLinkStatus(network.NamespaceName, "eth0")
	link.TypedSpec().HardwareAddr = nethelpers.HardwareAddr{0x12, 0x24, 0x11, 0x00, 0x00, 0x01}

	pod := k8s.NewStaticPod(k8s.NamespaceName, k8s.APIServerID)
	pod.TypedSpec().Pod = map[string]any{"metadata": map[string]any{"annotations": map[string]any{
		constants.AnnotationStaticPodConfigVersion:  "3",
		constants.AnnotationStaticPodSecretsVersion: "2",
	}}}

	wanted := k8s.NewExtraManifestsConfig()
	wanted.TypedSpec().ExtraManifests = []k8s.ExtraManifest{{Name: "one", Priority: "99"}, {Name: "two", Priority: "99"}}

	// The second is still being downloaded.
	manifest := k8s.NewManifest(k8s.ControlPlaneNamespaceName, "99-one")
	manifest.TypedSpec().Items = []k8s.SingleManifest{{Object: map[string]any{"kind": "Namespace"}}}

	return []resource.Resource{
		status, running, security, schematic, system, link, pod, wanted, manifest,
		k8s.NewKubeletSpec(k8s.NamespaceName, k8s.KubeletID),
		config.NewMachineConfigWithID(live, config.ActiveID),
		config.NewMachineConfigWithID(live, config.PersistentID),
	}
}

// readSpec refuses a resource's YAML if Talos has no such type, or its spec no such key or value.
func readSpec(in struct{ Type, YAML string }) (bool, error) {
	metadata := &cosi.Metadata{Type: in.Type, Version: "1", Phase: "running"}
	untyped, err := protobuf.Unmarshal(&cosi.Resource{Metadata: metadata, Spec: &cosi.Spec{}})
	if err != nil {
		return false, err
	}
	empty, err := protobuf.UnmarshalResource(untyped)
	if err != nil {
		return false, err
	}
	if empty == resource.Resource(untyped) {
		return false, errors.New("no such type")
	}
	return true, yaml.UnmarshalStrict([]byte(in.YAML), empty.Spec())
}
