package rpc

import (
	"reflect"
	"unicode/utf8"
)

// checkText refuses a string that is not UTF-8, which package json would change without a word.
func checkText(v reflect.Value) (err error) {
	switch kind := v.Kind(); {
	case kind == reflect.String && !utf8.ValidString(v.String()):
		return &Error{Code: CodeInvalid, Message: "a string of the call is not UTF-8", Hint: "send such bytes as a file's Data, or with Input"} // not quoted: it may be a secret
	case kind == reflect.Pointer:
		return checkText(v.Elem())
	case kind == reflect.Struct:
		for i := 0; i < v.NumField() && err == nil; i++ {
			if v.Type().Field(i).IsExported() {
				err = checkText(v.Field(i))
			}
		}
	case kind == reflect.Slice && v.Type().Elem().Kind() != reflect.Uint8:
		for i := 0; i < v.Len() && err == nil; i++ {
			err = checkText(v.Index(i))
		}
	case kind == reflect.Map:
		for entry := v.MapRange(); err == nil && entry.Next(); {
			if err = checkText(entry.Key()); err == nil {
				err = checkText(entry.Value())
			}
		}
	}
	return err
}
