#include <cerrno>
#include <system_error>

#include "bindings.h"

namespace shoestring::python {
namespace {

// The classes are written in Python, where they pickle and carry their own docstrings.
template <class... Details>
void raise(const char* name, const Error& error, Details... details) {
  const nb::object type = nb::module_::import_("shoestring._errors").attr(name);
  PyErr_SetObject(type.ptr(), type(error.what(), details...).ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const CorruptPacket& error) {
    raise("CorruptPacket", error);
  } catch (const WrongBase& error) {
    raise("WrongBase", error);
  } catch (const BudgetTooSmall& error) {
    raise("BudgetTooSmall", error, error.minimum());
  } catch (const NonFinite& error) {
    raise("NonFinite", error);
  } catch (const Unsupported& error) {
    raise("Unsupported", error);
  } catch (const Error& error) {
    raise("Error", error);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  }
}

}  // namespace

void bind_errors(nb::module_& /*module*/) { nb::register_exception_translator(translate); }

}  // namespace shoestring::python
