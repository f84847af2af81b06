find_package(CLI11 REQUIRED)
pkg_check_modules(EDIT REQUIRED IMPORTED_TARGET libedit)

outrider_room(cli
  SOURCES
    arguments.cpp bandwidth.cpp chat_commands.cpp connect.cpp console.cpp downloads.cpp figures.cpp flag_values.cpp
    flags.cpp line_editor.cpp load.cpp log_queue.cpp prompt_text.cpp run.cpp serve.cpp settings.cpp show.cpp
    follow.cpp suggestion.cpp
    bench/bench.cpp bench/measure.cpp bench/report.cpp bench/statistics.cpp bench/workloads.cpp
    check/check.cpp check/conventions.cpp check/divergence.cpp check/findings.cpp check/replies.cpp check/scorer.cpp
    check/subject.cpp check/texts.cpp
    choosing.cpp doctor.cpp table.cpp tune/crossovers.cpp tune/expert_bench.cpp tune/tune.cpp
  LINKS outrider_server outrider_chat outrider_engine outrider_hub CLI11::CLI11 PkgConfig::EDIT)
set_source_files_properties(arguments.cpp check/check.cpp PROPERTIES
  COMPILE_DEFINITIONS OUTRIDER_VERSION="${PROJECT_VERSION}")

add_executable(outrider main.cpp)
target_link_libraries(outrider PRIVATE outrider_cli spdlog::spdlog)
