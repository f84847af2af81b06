# Writes page/files.cpp in the build folder, with the page and the two libraries that it takes from the distribution.
find_file(OUTRIDER_MARKED marked.min.js PATHS /usr/share/javascript/marked REQUIRED DOC "marked 4, from libjs-marked")
find_file(OUTRIDER_HIGHLIGHT highlight.min.js PATHS /usr/share/javascript/highlight.js REQUIRED
  DOC "highlight.js 9, from libjs-highlight.js")

set(page_files "")
function(add_page_file path type file)
  file(READ ${file} text)
  set(page_files "${page_files}    {\"${path}\", \"${type}\", R\"page(${text})page\"sv},\n" PARENT_SCOPE)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
endfunction()

add_page_file(/ text/html ${CMAKE_CURRENT_LIST_DIR}/page.html)
add_page_file(/page.css text/css ${CMAKE_CURRENT_LIST_DIR}/page.css)
foreach(module attachments charts dom markdown page saved_chats)
  add_page_file(/${module}.js text/javascript ${CMAKE_CURRENT_LIST_DIR}/${module}.js)
endforeach()
add_page_file(/marked.js text/javascript ${OUTRIDER_MARKED})
add_page_file(/highlight.js text/javascript ${OUTRIDER_HIGHLIGHT})
configure_file(${CMAKE_CURRENT_LIST_DIR}/files.cpp.in page/files.cpp @ONLY)

# Their licences must go with a copy of the program.
include(GNUInstallDirs)
foreach(package libjs-marked libjs-highlight.js)
  install(FILES /usr/share/doc/${package}/copyright TYPE DOC RENAME copyright.${package} OPTIONAL)
endforeach()
