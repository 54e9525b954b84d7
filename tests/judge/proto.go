package main

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/bufbuild/protocompile"
	_ "github.com/siderolabs/talos/pkg/machinery/api/resource/config"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

type comparison struct {
	// Equal counts the fields and enum values that agree.
	Equal int `json:"equal"`
	// Missing names what this release does not have, by name or by number.
	Missing []protoreflect.FullName `json:"missing"`
	// Different says what this release has in another form.
	Different []string `json:"different"`
}

// compareMessages compares the .proto files of a directory with the real descriptors.
func compareMessages(directory string) (*comparison, error) {
	paths, err := filepath.Glob(filepath.Join(directory, "*.proto"))
	if err != nil {
		return nil, err
	}
	for index, path := range paths {
		paths[index] = filepath.Base(path)
	}
	sources := &protocompile.SourceResolver{ImportPaths: []string{directory}}
	compiler := protocompile.Compiler{Resolver: protocompile.WithStandardImports(sources)}
	files, err := compiler.Compile(context.Background(), paths...)
	if err != nil {
		return nil, err
	}
	result := &comparison{Missing: []protoreflect.FullName{}, Different: []string{}}
	for _, file := range files {
		result.scope(file)
	}
	return result, nil
}

// scope is a file or a message.
type scope interface {
	Messages() protoreflect.MessageDescriptors
	Enums() protoreflect.EnumDescriptors
}

func (c *comparison) scope(ours scope) {
	for index := range ours.Messages().Len() {
		c.message(ours.Messages().Get(index))
	}
	for index := range ours.Enums().Len() {
		c.enum(ours.Enums().Get(index))
	}
}

func (c *comparison) message(ours protoreflect.MessageDescriptor) {
	theirs, ok := upstream(ours.FullName()).(protoreflect.MessageDescriptor)
	if !ok {
		c.Missing = append(c.Missing, ours.FullName())
		return
	}
	for index := range ours.Fields().Len() {
		our := ours.Fields().Get(index)
		their := theirs.Fields().ByNumber(our.Number())
		if their == nil {
			their = theirs.Fields().ByName(our.Name())
		}
		if their == nil {
			c.Missing = append(c.Missing, our.FullName())
			continue
		}
		c.compare(our.FullName(), declaration(our), declaration(their))
	}
	c.scope(ours)
}

func (c *comparison) enum(ours protoreflect.EnumDescriptor) {
	theirs, ok := upstream(ours.FullName()).(protoreflect.EnumDescriptor)
	if !ok {
		c.Missing = append(c.Missing, ours.FullName())
		return
	}
	for index := range ours.Values().Len() {
		our := ours.Values().Get(index)
		their := theirs.Values().ByName(our.Name())
		if their == nil {
			c.Missing = append(c.Missing, our.FullName())
			continue
		}
		c.compare(our.FullName(), fmt.Sprint(our.Number()), fmt.Sprint(their.Number()))
	}
}

func (c *comparison) compare(name protoreflect.FullName, ours, theirs string) {
	if ours == theirs {
		c.Equal++
	} else {
		c.Different = append(c.Different, fmt.Sprintf("%s is %q, and in Talos %q", name, ours, theirs))
	}
}

// declaration is all of a field that matters on the wire, and its name.
func declaration(field protoreflect.FieldDescriptor) string {
	of := field.Kind().String()
	if field.Message() != nil {
		of = string(upstreamName(field.Message().FullName()))
	} else if field.Enum() != nil {
		of = string(upstreamName(field.Enum().FullName()))
	}
	if field.ContainingOneof() != nil {
		of = "oneof " + of
	}
	name := strings.ToLower(strings.ReplaceAll(string(field.Name()), "_", ""))
	return fmt.Sprintf("%s %s %s = %d", field.Cardinality(), of, name, field.Number())
}

// upstreamName undoes the shorter package names of proto/.
func upstreamName(name protoreflect.FullName) protoreflect.FullName {
	if name.Parent() == "rpc" {
		return "google." + name
	}
	if rest, ok := strings.CutPrefix(string(name), "cosi.resource.ResourceDefinitionSpec"); ok {
		return protoreflect.FullName("cosi.resource.meta.ResourceDefinitionSpec" + rest)
	}
	return name
}

// upstream returns nil for a name that Talos does not have.
func upstream(name protoreflect.FullName) protoreflect.Descriptor {
	descriptor, _ := protoregistry.GlobalFiles.FindDescriptorByName(upstreamName(name))
	return descriptor
}

// findMethod takes a gRPC path, such as /machine.MachineService/Version.
func findMethod(path string) (protoreflect.MethodDescriptor, error) {
	name := strings.ReplaceAll(strings.TrimPrefix(path, "/"), "/", ".")
	method, ok := upstream(protoreflect.FullName(name)).(protoreflect.MethodDescriptor)
	if !ok {
		return nil, fmt.Errorf("no method %s", path)
	}
	return method, nil
}

// describeMethod names a method's request and its reply.
func describeMethod(path string) ([]protoreflect.FullName, error) {
	method, err := findMethod(path)
	if err != nil {
		return nil, err
	}
	return []protoreflect.FullName{method.Input().FullName(), method.Output().FullName()}, nil
}
