/* The emulator's wheel asks for two functions of glibc 2.38, which older versions have under their plain names. */
#include <stdarg.h>

unsigned long long strtoull(const char *, char **, int);
int vsscanf(const char *, const char *, va_list);

unsigned long long __isoc23_strtoull(const char *text, char **end, int base) { return strtoull(text, end, base); }

int __isoc23_sscanf(const char *text, const char *format, ...) {
    va_list rest;
    va_start(rest, format);
    int count = vsscanf(text, format, rest);
    va_end(rest);
    return count;
}
