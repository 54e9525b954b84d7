package main

import (
	"encoding"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"reflect"
	"slices"
	"strings"

	"github.com/siderolabs/talos/pkg/machinery/config/configloader"
	"github.com/siderolabs/talos/pkg/machinery/config/types/v1alpha1"
)

// shape is a Go type as YAML sees it.
type shape struct {
	// Form is Go's name for the kind of type, or "custom" for one that parses itself.
	Form   string  `json:"form"`
	Name   string  `json:"name"`
	Inner  *shape  `json:"inner,omitempty"`
	Fields []field `json:"fields,omitempty"`
	// Words are an enum's names.
	Words            []string `json:"words,omitempty"`
	ControlPlaneOnly bool     `json:"controlPlaneOnly"`
}

type field struct {
	Name    string `json:"name"`
	Shape   shape  `json:"shape"`
	Always  bool   `json:"always"`
	Replace bool   `json:"replace"`
}

// describeKinds gives the shape of every kind of document: those in Talos's JSON schema, which
// lacks a few, and those of the candidates that it can load.
func describeKinds(candidates []string) (map[string]shape, error) {
	published, err := publishedKinds()
	if err != nil {
		return nil, err
	}
	shapes := map[string]shape{"v1alpha1": describe(reflect.TypeFor[v1alpha1.Config]())}
	for _, kind := range slices.Concat(published, candidates) {
		header := "apiVersion: v1alpha1\nkind: " + kind + "\n"
		loaded, err := configloader.NewFromBytes([]byte(header))
		if err != nil {
			loaded, err = configloader.NewFromBytes([]byte(header + "name: a\n"))
		}
		if err == nil && kind != "v1alpha1" {
			shapes[kind] = describe(reflect.TypeOf(loaded.Documents()[0]).Elem())
		}
	}
	return shapes, nil
}

// publishedKinds reads the schema that .ci/install-judge puts beside the program. The library's
// own list is internal.
func publishedKinds() ([]string, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	text, err := os.ReadFile(program + ".schema.json")
	if err != nil {
		return nil, err
	}
	var schema struct {
		Definitions map[string]struct {
			Properties struct{ Kind struct{ Enum []string } }
		} `json:"$defs"`
	}
	if err := json.Unmarshal(text, &schema); err != nil {
		return nil, err
	}
	var kinds []string
	for _, definition := range schema.Definitions {
		kinds = append(kinds, definition.Properties.Kind.Enum...)
	}
	return kinds, nil
}

func describe(of reflect.Type) shape {
	result := shape{Form: of.Kind().String(), Name: of.String()}
	_, result.ControlPlaneOnly = reflect.PointerTo(of).MethodByName("ControlplaneOnlyDocument")
	_, readsYAML := reflect.PointerTo(of).MethodByName("UnmarshalYAML")
	_, readsText := reflect.PointerTo(of).MethodByName("UnmarshalText")
	if readsYAML || readsText {
		result.Form = "custom"
		result.Words = words(of)
		return result
	}
	switch of.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Map:
		inner := describe(of.Elem())
		result.Inner = &inner
	case reflect.Struct:
		result.Fields = fields(of)
	}
	return result
}

func fields(of reflect.Type) []field {
	var found []field
	for index := range of.NumField() {
		member := of.Field(index)
		name, options, _ := strings.Cut(member.Tag.Get("yaml"), ",")
		if !member.IsExported() || name == "-" {
			continue
		}
		if strings.Contains(options, "inline") && member.Type.Kind() == reflect.Struct {
			found = append(found, fields(member.Type)...)
			continue
		}
		found = append(found, field{
			Name:    name,
			Shape:   describe(member.Type),
			Always:  !strings.Contains(options, "omitempty"),
			Replace: member.Tag.Get("merge") == "replace",
		})
	}
	return found
}

var knownWords = map[reflect.Type][]string{}

// words finds an enum's names by printing each small number and reading it back.
func words(of reflect.Type) []string {
	value := reflect.New(of)
	reader, ok := reflect.New(of).Interface().(encoding.TextUnmarshaler)
	if !ok || !value.Elem().CanInt() && !value.Elem().CanUint() {
		return nil
	}
	if found, ok := knownWords[of]; ok {
		return found
	}
	var found []string
	for number := range math.MaxUint16 {
		value.Elem().Set(reflect.ValueOf(number).Convert(of))
		word := fmt.Sprint(value.Elem().Interface())
		if !strings.Contains(word, "(") && !slices.Contains(found, word) && reader.UnmarshalText([]byte(word)) == nil {
			found = append(found, word)
		}
	}
	knownWords[of] = found
	return found
}
