package ztunnel

import (
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
)

// referenceMessages describes ztunnel's messages to the protobuf library, which then serves as the reference.
const referenceMessages = `name: "zds.proto" syntax: "proto3"
message_type { name: "Request"
  field { name: "add" number: 1 type_name: "Add" } }
message_type { name: "Add"
  field { name: "uid" number: 1 type: TYPE_STRING }
  field { name: "info" number: 2 type_name: "Info" } }
message_type { name: "Info"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "namespace" number: 2 type: TYPE_STRING }
  field { name: "account" number: 3 type: TYPE_STRING } }
message_type { name: "Response"
  field { name: "ack" number: 1 type_name: "Ack" } }
message_type { name: "Ack"
  field { name: "error" number: 1 type: TYPE_STRING } }`

func referenceMessage(f *testing.F, name protoreflect.Name) protoreflect.MessageDescriptor {
	var description descriptorpb.FileDescriptorProto
	if err := prototext.Unmarshal([]byte(referenceMessages), &description); err != nil {
		f.Fatal(err)
	}
	file, err := protodesc.NewFile(&description, nil)
	if err != nil {
		f.Fatal(err)
	}
	return file.Messages().ByName(name)
}

func fieldOf(m protoreflect.Message, name protoreflect.Name) (value protoreflect.Value, isSet bool) {
	field := m.Descriptor().Fields().ByName(name)
	return m.Get(field), m.Has(field)
}

// FuzzAdd checks that a workload is accepted exactly if ztunnel could read its add, and that it reads the same names.
func FuzzAdd(f *testing.F) {
	f.Add("0b6f0a52-5f0e-4c1e-9d57-1b0d3c1f7a11", "web-0", "shop", "default")
	f.Add("u", "", "", "")
	f.Add("u", "\xff", "é", strings.Repeat("a", 127))
	f.Add("u", strings.Repeat("a", maxRequest), "", "")
	request := referenceMessage(f, "Request")
	f.Fuzz(func(t *testing.T, uid, name, namespace, account string) {
		sent := Workload{uid, name, namespace, account}
		packet, message := encodeAdd(sent), dynamicpb.NewMessage(request)
		readable := proto.Unmarshal(packet, message) == nil && len(packet) <= maxRequest && uid != ""
		if err := sent.validate(); (err == nil) != readable {
			t.Fatalf("%q is readable: %v, and validate says %v", sent, readable, err)
		}
		if !readable {
			return
		}
		text := func(m protoreflect.Value, name protoreflect.Name) string {
			value, _ := fieldOf(m.Message(), name)
			return value.String()
		}
		add, _ := fieldOf(message, "add")
		info, hasInfo := fieldOf(add.Message(), "info")
		if got := (Workload{text(add, "uid"), text(info, "name"), text(info, "namespace"), text(info, "account")}); !hasInfo || got != sent {
			t.Errorf("%q arrives as %q", sent, got)
		}
	})
}

// FuzzReplyAgainstProtobuf checks that whatever a protobuf library would send is never mistaken: above all, that
// no refusal passes for a success.
func FuzzReplyAgainstProtobuf(f *testing.F) {
	for _, seed := range []string{"", "\x0a\x00", "\x0a\x10\x0a\x0eaddress in use", "\x10\x01\x0a\x05\x10\x07\x0a\x01e\x1a\x01x"} {
		f.Add([]byte(seed))
	}
	response := referenceMessage(f, "Response")
	f.Fuzz(func(t *testing.T, data []byte) {
		message := dynamicpb.NewMessage(response)
		if proto.Unmarshal(data, message) != nil {
			return
		}
		packet, err := proto.Marshal(message)
		if err != nil {
			t.Fatal(err)
		}
		ack, hasAck := fieldOf(message, "ack")
		want, _ := fieldOf(ack.Message(), "error")
		// The library keeps a field 1 of the wrong type as an unknown one, where we refuse the message.
		mayRefuse := !hasAck || len(message.GetUnknown())+len(ack.Message().GetUnknown()) > 0
		switch got, err := decodeReply(packet); {
		case err != nil && !mayRefuse:
			t.Errorf("% x was refused: %v", packet, err)
		case err == nil && (!hasAck || got != printable(want.String())):
			t.Errorf("% x was read as %q, and is %v", packet, got, message)
		}
	})
}
